/* The Python module. It takes addresses, which formats.py has checked, so it needs no headers of torch. */

#define _GNU_SOURCE
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <dlfcn.h>

#include "operations.h"

static const InstructionSet *const INSTRUCTION_SETS[] = {
#if defined(__x86_64__)
    &AVX512_VNNI,
    &AVX2,
#elif defined(__aarch64__)
    &NEON,
#endif
    NULL,
};

static const InstructionSet *supported[sizeof INSTRUCTION_SETS / sizeof *INSTRUCTION_SETS]; /* the best first */
static int supported_count;
static RunTeam run_team;

/* These converters are for "O&". */

static int to_address(PyObject *number, void *address) {
    *(void **)address = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static int to_machine(PyObject *tuple, void *result) {
    Machine *machine = result;
    int choice;
    if (!PyArg_ParseTuple(tuple, "iii", &choice, &machine->threads, &machine->dtype)) return 0;
    if (choice < 0 || choice >= supported_count) {
        PyErr_SetString(PyExc_ValueError, "This processor has no such instruction set.");
        return 0;
    }
    machine->kernels = supported[choice];
    machine->run_team = run_team;
    return 1;
}

static int to_format(PyObject *tuple, void *result) {
    Format *format = result;
    return PyArg_ParseTuple(tuple, "iiiiiif", &format->encoding, &format->outputs, &format->inputs, &format->group,
                            &format->rotation, &format->scaling, &format->factor);
}

static int to_matrix(PyObject *list, void *result) {
    Matrix *matrix = result;
    const uint8_t **parts[] = {&matrix->weight, &matrix->group_scales, &matrix->row_scales, &matrix->levels};
    for (int part = 0; part < 4; part++) {
        PyObject *address = PyList_GetItem(list, part);
        if (!address || !to_address(address, parts[part])) return 0;
    }
    return 1;
}

static int to_past(PyObject *tuple, void *result) {
    Past *past = result;
    return PyArg_ParseTuple(tuple, "iiiO&O&nn", &past->heads, &past->tokens, &past->width, to_address, &past->keys,
                            to_address, &past->values, &past->key_stride, &past->value_stride);
}

static PyObject *finish(bool had_memory) { return had_memory ? Py_NewRef(Py_None) : PyErr_NoMemory(); }

static PyObject *linear(PyObject *module, PyObject *arguments) {
    Machine machine;
    Format format;
    Matrix matrix = {.format = &format};
    void *inputs, *outputs;
    int count;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&iO&", to_machine, &machine, to_format, &format, to_matrix, &matrix,
                          to_address, &inputs, &count, to_address, &outputs)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    bool had_memory = run_linear(&machine, &matrix, inputs, count, outputs);
    PyEval_RestoreThread(thread);
    return finish(had_memory);
}

static PyObject *unpack(PyObject *module, PyObject *arguments) {
    Machine machine;
    Format format;
    Matrix matrix = {.format = &format};
    void *values;
    int start, stop;
    if (!PyArg_ParseTuple(arguments, "O&O&O&iiO&", to_machine, &machine, to_format, &format, to_matrix, &matrix, &start,
                          &stop, to_address, &values)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    run_unpack(&machine, &matrix, start, stop, values);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

/* Each entry of the list is an expert's index, and then the addresses of each of its matrices. */
static bool read_experts(PyObject *list, const Format *formats, int projections, Expert *experts) {
    for (Py_ssize_t place = 0; place < PyList_Size(list); place++) {
        Expert *expert = &experts[place];
        Matrix *matrices = expert->matrices;
        if (!PyArg_ParseTuple(PyList_GetItem(list, place), projections == 2 ? "iO&O&" : "iO&O&O&", &expert->index,
                              to_matrix, &matrices[0], to_matrix, &matrices[1], to_matrix, &matrices[2])) {
            return false;
        }
        for (int projection = 0; projection < projections; projection++) {
            matrices[projection].format = &formats[projection];
        }
    }
    return true;
}

static PyObject *experts(PyObject *module, PyObject *arguments) {
    Machine machine;
    Routing routing;
    Format formats[3];
    PyObject *format_tuple, *list;
    void *hidden, *mixed;
    int gate_is_first;
    if (!PyArg_ParseTuple(arguments, "O&O!pO!(iiO&O&O&)O&O&", to_machine, &machine, &PyTuple_Type, &format_tuple,
                          &gate_is_first, &PyList_Type, &list, &routing.tokens, &routing.top_k, to_address,
                          &routing.chosen, to_address, &routing.weights, to_address, &routing.outputs, to_address,
                          &hidden, to_address, &mixed) ||
        !PyArg_ParseTuple(format_tuple, "O&O&|O&", to_format, &formats[0], to_format, &formats[1], to_format,
                          &formats[2])) {
        return NULL;
    }
    int count = PyList_Size(list), projections = PyTuple_Size(format_tuple);
    if (count == 0) Py_RETURN_NONE;
    Expert *routed = PyMem_Calloc(count, sizeof(Expert));
    if (!routed) return PyErr_NoMemory();
    PyObject *result = NULL;
    if (read_experts(list, formats, projections, routed)) {
        PyThreadState *thread = PyEval_SaveThread();
        bool had_memory = run_experts(&machine, routed, count, projections, gate_is_first, &routing, hidden, mixed);
        PyEval_RestoreThread(thread);
        result = finish(had_memory);
    }
    PyMem_Free(routed);
    return result;
}

static PyObject *rms_norm(PyObject *module, PyObject *arguments) {
    Machine machine;
    void *inputs, *weight, *outputs;
    int count, width;
    float epsilon;
    if (!PyArg_ParseTuple(arguments, "O&O&iiO&fO&", to_machine, &machine, to_address, &inputs, &count, &width,
                          to_address, &weight, &epsilon, to_address, &outputs)) {
        return NULL;
    }
    return finish(run_rms_norm(&machine, inputs, count, width, weight, epsilon, outputs));
}

static PyObject *rotary(PyObject *module, PyObject *arguments) {
    Machine machine;
    void *heads, *cos, *sin;
    int count, width;
    if (!PyArg_ParseTuple(arguments, "O&O&iiO&O&", to_machine, &machine, to_address, &heads, &count, &width, to_address,
                          &cos, to_address, &sin)) {
        return NULL;
    }
    return finish(run_rotary(&machine, heads, count, width, cos, sin));
}

static PyObject *attention(PyObject *module, PyObject *arguments) {
    Machine machine;
    Past past;
    void *queries, *outputs;
    int group;
    float scale;
    if (!PyArg_ParseTuple(arguments, "O&O&iO&fO&", to_machine, &machine, to_address, &queries, &group, to_past, &past,
                          &scale, to_address, &outputs)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    bool had_memory = run_attention(&machine, queries, group, &past, scale, outputs);
    PyEval_RestoreThread(thread);
    return finish(had_memory);
}

/* Each entry of the list is a matrix's format and its addresses. */
static PyObject *attention_layer(PyObject *module, PyObject *arguments) {
    Machine machine;
    Past past;
    Format formats[4];
    Matrix matrices[4];
    PyObject *list;
    void *hidden, *cos, *sin, *outputs;
    float scale;
    if (!PyArg_ParseTuple(arguments, "O&O!O&O&O&O&fO&", to_machine, &machine, &PyList_Type, &list, to_address, &hidden,
                          to_address, &cos, to_address, &sin, to_past, &past, &scale, to_address, &outputs)) {
        return NULL;
    }
    for (int place = 0; place < 4; place++) {
        PyObject *entry = PyList_GetItem(list, place);
        matrices[place].format = &formats[place];
        if (!entry || !PyArg_ParseTuple(entry, "O&O&", to_format, &formats[place], to_matrix, &matrices[place])) {
            return NULL;
        }
    }
    PyThreadState *thread = PyEval_SaveThread();
    bool had_memory = run_attention_layer(&machine, matrices, hidden, cos, sin, &past, scale, outputs);
    PyEval_RestoreThread(thread);
    return finish(had_memory);
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyTuple_New(supported_count);
    for (int choice = 0; names && choice < supported_count; choice++) {
        PyObject *name = PyUnicode_FromString(supported[choice]->name);
        if (!name || PyTuple_SetItem(names, choice, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyObject *has_threads(PyObject *module, PyObject *unused) { return PyBool_FromLong(run_team != NULL); }

static PyMethodDef METHODS[] = {
    {"linear", linear, METH_VARARGS, NULL},
    {"unpack", unpack, METH_VARARGS, NULL},
    {"experts", experts, METH_VARARGS, NULL},
    {"rms_norm", rms_norm, METH_VARARGS, NULL},
    {"rotary", rotary, METH_VARARGS, NULL},
    {"attention", attention, METH_VARARGS, NULL},
    {"attention_layer", attention_layer, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"has_threads", has_threads, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "extension", .m_methods = METHODS};

PyMODINIT_FUNC PyInit_extension(void) {
    supported_count = 0;
    for (const InstructionSet *const *set = INSTRUCTION_SETS; *set; set++) {
        if ((*set)->is_supported()) supported[supported_count++] = *set;
    }
    /* The OpenMP library that torch has loaded. Threads of our own would compete with its threads while those spin. */
    run_team = (RunTeam)dlsym(RTLD_DEFAULT, "GOMP_parallel");
    return PyModule_Create(&MODULE);
}
