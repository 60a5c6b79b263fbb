/* Prepare the activations, and share a matmul's outputs between threads. No result depends on their number. */

#include "operations.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define LEAST_SHARE 65536 /* the weights that are worth another thread's while */
#define ALIGNMENT 64

/* Zeroed working memory, all of which is freed together. */
typedef struct {
    void *blocks[32];
    int count;
    bool failed;
} Scratch;

static void *take(Scratch *scratch, size_t count, size_t size) {
    void *block = calloc(count * size + ALIGNMENT, 1);
    scratch->blocks[scratch->count++] = block;
    scratch->failed |= block == NULL;
    return (void *)(((uintptr_t)block + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
}

/* Returns whether all of it was there. */
static bool release(Scratch *scratch) {
    for (int block = 0; block < scratch->count; block++) free(scratch->blocks[block]);
    return !scratch->failed;
}

/* Tiles of outputs, which threads take in shrinking shares: long runs are read fastest, and short ones end together. */
typedef struct Queue {
    const Machine *machine;
    void (*run)(const struct Queue *queue, int start, int stop);
    int tiles;
    int least_tiles;
    atomic_int next;
} Queue;

static void work(void *data) {
    Queue *queue = data;
    int start = atomic_load(&queue->next);
    while (start < queue->tiles) {
        int share = (queue->tiles - start) / (2 * queue->machine->threads);
        int stop = start + (share > queue->least_tiles ? share : queue->least_tiles);
        if (atomic_compare_exchange_weak(&queue->next, &start, stop)) {
            queue->run(queue, start, stop < queue->tiles ? stop : queue->tiles);
            start = atomic_load(&queue->next);
        }
    }
}

static void drain(Queue *queue, size_t values_per_tile) {
    const Machine *machine = queue->machine;
    queue->least_tiles = (LEAST_SHARE - 1) / values_per_tile + 1;
    if (machine->run_team && machine->threads > 1 && queue->tiles >= 2 * queue->least_tiles) {
        machine->run_team(work, queue, machine->threads, 0);
    } else {
        queue->run(queue, 0, queue->tiles);
    }
}

typedef struct {
    const Matrix *matrix;
    const Row *rows;
    int count;
} Matmul;

typedef struct {
    Queue queue;
    const Matmul *matmuls;
    int tiles_each;
} MatmulQueue;

static void multiply_tiles(const Queue *queue, int start, int stop) {
    const MatmulQueue *matmuls = (const MatmulQueue *)queue;
    while (start < stop) {
        const Matmul *matmul = &matmuls->matmuls[start / matmuls->tiles_each];
        int first = start % matmuls->tiles_each;
        int tiles = stop - start < matmuls->tiles_each - first ? stop - start : matmuls->tiles_each - first;
        int output = first * TILE;
        queue->machine->kernels->multiply(matmul->matrix, matmul->rows, matmul->count, output, output + tiles * TILE);
        start += tiles;
    }
}

/* The matrices have one format. */
static void multiply_all(const Machine *machine, const Matmul *matmuls, int count) {
    const Format *format = matmuls->matrix->format;
    int tiles_each = padded(format->outputs) / TILE;
    MatmulQueue queue = {{.machine = machine, .run = multiply_tiles, .tiles = count * tiles_each}, matmuls, tiles_each};
    drain(&queue.queue, TILE * format->inputs);
}

/* Rows of activations as one format reads them. Rounding to 16 bits is finer than bfloat16 but coarser than float32,
 * so a float32 row gets a second term, which is the error of the first. */
typedef struct {
    const Format *format;
    int terms;
    size_t stride;
    size_t groups;
    float *values;
    int16_t *codes;
    Rounding *roundings;
} Inputs;

static Inputs make_inputs(const Machine *machine, Scratch *scratch, const Format *format, size_t count) {
    Inputs inputs = {.format = format, .terms = 1, .stride = padded(format->inputs)};
    inputs.values = take(scratch, count * inputs.stride, sizeof(float));
    if (format->encoding == INT4) {
        inputs.terms = machine->dtype == FLOAT32 ? 2 : 1;
        inputs.groups = inputs.stride / format->group;
        inputs.codes = take(scratch, count * inputs.terms * inputs.stride, sizeof(int16_t));
        inputs.roundings = take(scratch, count * inputs.terms * inputs.groups, sizeof(Rounding));
    }
    return inputs;
}

/* Once a row's values are in place. */
static void prepare_row(const Machine *machine, const Inputs *inputs, size_t row) {
    float *values = inputs->values + row * inputs->stride;
    machine->kernels->rotate(values, inputs->format->inputs, inputs->format->rotation);
    if (inputs->format->encoding != INT4) return;
    for (size_t term = row * inputs->terms; term < (row + 1) * inputs->terms; term++) {
        int16_t *codes = inputs->codes + term * inputs->stride;
        Rounding *roundings = inputs->roundings + term * inputs->groups;
        machine->kernels->round(values, inputs->stride, inputs->format->group, codes, roundings);
    }
}

static void load_rows(const Machine *machine, const Inputs *inputs, const uint8_t *source, int count) {
    int width = inputs->format->inputs;
    for (size_t row = 0; row < (size_t)count; row++) {
        const uint8_t *stored = source + row * width * item_size(machine->dtype);
        machine->kernels->load(stored, machine->dtype, width, inputs->values + row * inputs->stride);
        prepare_row(machine, inputs, row);
    }
}

/* Add a row's terms to the list, and return its new end. */
static Row *list_row(Row *list, const Inputs *inputs, size_t row, float *outputs) {
    for (size_t term = row * inputs->terms; term < (row + 1) * inputs->terms; term++) {
        *list = (Row){.values = inputs->values + row * inputs->stride, .outputs = outputs};
        if (inputs->codes) {
            list->codes = inputs->codes + term * inputs->stride;
            list->roundings = inputs->roundings + term * inputs->groups;
        }
        list++;
    }
    return list;
}

static void store_row(const Machine *machine, const float *values, int width, void *target, size_t row) {
    machine->kernels->store(values, width, machine->dtype, (uint8_t *)target + row * width * item_size(machine->dtype));
}

bool run_linear(const Machine *machine, const Matrix *matrix, const void *source, int count, void *target) {
    size_t stride = padded(matrix->format->outputs);
    Scratch scratch = {0};
    Inputs inputs = make_inputs(machine, &scratch, matrix->format, count);
    float *outputs = take(&scratch, count * stride, sizeof(float));
    Row *rows = take(&scratch, count * inputs.terms, sizeof(Row));
    if (scratch.failed) return release(&scratch);

    load_rows(machine, &inputs, source, count);
    Row *end = rows;
    for (int row = 0; row < count; row++) end = list_row(end, &inputs, row, outputs + row * stride);
    multiply_all(machine, &(Matmul){matrix, rows, end - rows}, 1);
    for (int row = 0; row < count; row++) {
        store_row(machine, outputs + row * stride, matrix->format->outputs, target, row);
    }
    return release(&scratch);
}

typedef struct {
    Queue queue;
    const Matrix *matrix;
    int start;
    int stop;
    uint8_t *values;
} UnpackQueue;

static void unpack_tiles(const Queue *queue, int first_tile, int last_tile) {
    const UnpackQueue *job = (const UnpackQueue *)queue;
    int dtype = queue->machine->dtype;
    int start = job->start + first_tile * TILE, stop = job->start + last_tile * TILE;
    uint8_t *values = job->values + (size_t)first_tile * TILE * job->matrix->format->inputs * item_size(dtype);
    queue->machine->kernels->unpack(job->matrix, start, stop < job->stop ? stop : job->stop, dtype, values);
}

void run_unpack(const Machine *machine, const Matrix *matrix, int start, int stop, void *values) {
    int tiles = padded(stop - start) / TILE;
    UnpackQueue job = {{.machine = machine, .run = unpack_tiles, .tiles = tiles}, matrix, start, stop, values};
    drain(&job.queue, TILE * matrix->format->inputs);
}

/* The experts of one call. A pair is a place in the routing: one token with one of its experts. */
typedef struct {
    const Expert *experts;
    int count;
    const Routing *routing;
    Row *rows;
    Matmul *matmuls;
} Group;

static bool has_pair(const Group *group, int pair) {
    for (int expert = 0; expert < group->count; expert++) {
        if (group->experts[expert].index == group->routing->chosen[pair]) return true;
    }
    return false;
}

/* One projection of every expert. The outputs have a row for each pair, and the inputs one for `pairs_per_row`. */
static void project(const Machine *machine, const Group *group, int projection, const Inputs *inputs, int pairs_per_row,
                    float *outputs) {
    const Routing *routing = group->routing;
    size_t stride = padded(inputs->format->outputs);
    Row *end = group->rows;
    for (int expert = 0; expert < group->count; expert++) {
        Row *rows = end;
        for (int pair = 0; pair < routing->tokens * routing->top_k; pair++) {
            if (routing->chosen[pair] == group->experts[expert].index) {
                end = list_row(end, inputs, pair / pairs_per_row, outputs + pair * stride);
            }
        }
        group->matmuls[expert] = (Matmul){&group->experts[expert].matrices[projection], rows, end - rows};
    }
    multiply_all(machine, group->matmuls, group->count);
}

static void mix(const Machine *machine, const Routing *routing, int width, float *totals, void *mixed) {
    for (int token = 0; token < routing->tokens; token++) {
        memset(totals, 0, width * sizeof(float));
        for (size_t pair = token * routing->top_k; pair < (size_t)(token + 1) * routing->top_k; pair++) {
            const float *output = routing->outputs + pair * padded(width);
            machine->kernels->add_scaled(output, routing->weights[pair], width, totals);
        }
        store_row(machine, totals, width, mixed, token);
    }
}

bool run_experts(const Machine *machine, const Expert *experts, int count, int projections, bool gate_is_first,
                 const Routing *routing, const void *hidden, void *mixed) {
    size_t pairs = routing->tokens * routing->top_k;
    int last = projections - 1;
    const Format *down = experts->matrices[last].format;
    Scratch scratch = {0};
    Row *rows = take(&scratch, 2 * pairs, sizeof(Row));
    Group group = {experts, count, routing, rows, take(&scratch, count, sizeof(Matmul))};
    Inputs tokens[2];
    float *inner[2];
    for (int projection = 0; projection < last; projection++) {
        const Format *format = experts->matrices[projection].format;
        tokens[projection] = make_inputs(machine, &scratch, format, routing->tokens);
        inner[projection] = take(&scratch, pairs * padded(format->outputs), sizeof(float));
    }
    Inputs activated = make_inputs(machine, &scratch, down, pairs);
    float *totals = take(&scratch, down->outputs, sizeof(float));
    if (scratch.failed) return release(&scratch);

    for (int projection = 0; projection < last; projection++) {
        load_rows(machine, &tokens[projection], hidden, routing->tokens);
        project(machine, &group, projection, &tokens[projection], routing->top_k, inner[projection]);
    }
    size_t stride = padded(experts->matrices[0].format->outputs);
    for (size_t pair = 0; pair < pairs; pair++) {
        if (!has_pair(&group, pair)) continue;
        const float *first = inner[0] + pair * stride;
        const float *second = last == 1 ? first + down->inputs : inner[1] + pair * stride;
        float *values = activated.values + pair * activated.stride;
        machine->kernels->swiglu(gate_is_first ? first : second, gate_is_first ? second : first, down->inputs, values);
        prepare_row(machine, &activated, pair);
    }
    project(machine, &group, last, &activated, 1, routing->outputs);
    mix(machine, routing, down->outputs, totals, mixed);
    return release(&scratch);
}

bool run_rms_norm(const Machine *machine, const void *inputs, int count, int width, const void *weight, float epsilon,
                  void *outputs) {
    Scratch scratch = {0};
    float *values = take(&scratch, padded(width), sizeof(float));
    float *scales = take(&scratch, width, sizeof(float));
    if (scratch.failed) return release(&scratch);

    machine->kernels->load(weight, machine->dtype, width, scales);
    for (size_t row = 0; row < (size_t)count; row++) {
        const uint8_t *stored = (const uint8_t *)inputs + row * width * item_size(machine->dtype);
        machine->kernels->load(stored, machine->dtype, width, values);
        machine->kernels->normalize(values, scales, width, epsilon);
        store_row(machine, values, width, outputs, row);
    }
    return release(&scratch);
}

bool run_rotary(const Machine *machine, void *heads, int count, int width, const void *cos, const void *sin) {
    Scratch scratch = {0};
    float *cosines = take(&scratch, 4 * width, sizeof(float));
    if (scratch.failed) return release(&scratch);

    float *sines = cosines + width, *values = sines + width, *rotated = values + width;
    machine->kernels->load(cos, machine->dtype, width, cosines);
    machine->kernels->load(sin, machine->dtype, width, sines);
    for (size_t head = 0; head < (size_t)count; head++) {
        const uint8_t *stored = (uint8_t *)heads + head * width * item_size(machine->dtype);
        machine->kernels->load(stored, machine->dtype, width, values);
        for (int low = 0, high = width / 2; high < width; low++, high++) {
            rotated[low] = values[low] * cosines[low] - values[high] * sines[low];
            rotated[high] = values[high] * cosines[high] + values[low] * sines[high];
        }
        store_row(machine, rotated, width, heads, head);
    }
    return release(&scratch);
}

/* Here a tile is one head of the past. */
typedef struct {
    Queue queue;
    const Past *past;
    int group;
    float scale;
    Row *rows; /* from each head's query to its scores */
    float *totals;
} AttentionQueue;

static void attend_heads(const Queue *queue, int start, int stop) {
    const AttentionQueue *job = (const AttentionQueue *)queue;
    const InstructionSet *kernels = queue->machine->kernels;
    const Past *past = job->past;
    Format format = {.encoding = queue->machine->dtype, .outputs = past->tokens, .inputs = past->width, .factor = 1};
    for (ptrdiff_t head = start; head < stop; head++) {
        const Row *rows = job->rows + head * job->group;
        Matrix keys = {.format = &format, .weight = past->keys + head * past->key_stride};
        kernels->multiply(&keys, rows, job->group, 0, padded(past->tokens));
        for (int row = 0; row < job->group; row++) kernels->softmax(rows[row].outputs, past->tokens, job->scale);
        kernels->mix_values(past->values + head * past->value_stride, format.encoding, past->tokens, past->width,
                            rows->outputs, job->group, job->totals + head * job->group * past->width);
    }
}

bool run_attention(const Machine *machine, const void *source, int group, const Past *past, float scale,
                   void *outputs) {
    size_t heads = past->heads * group, stride = padded(past->tokens);
    Scratch scratch = {0};
    float *queries = take(&scratch, heads * past->width, sizeof(float));
    float *scores = take(&scratch, heads * stride, sizeof(float));
    float *totals = take(&scratch, heads * past->width, sizeof(float));
    Row *rows = take(&scratch, heads, sizeof(Row));
    if (scratch.failed) return release(&scratch);

    machine->kernels->load(source, machine->dtype, heads * past->width, queries);
    for (size_t head = 0; head < heads; head++) {
        rows[head] = (Row){.values = queries + head * past->width, .outputs = scores + head * stride};
    }
    Queue queue = {.machine = machine, .run = attend_heads, .tiles = past->heads};
    AttentionQueue job = {queue, past, group, scale, rows, totals};
    drain(&job.queue, 2 * (size_t)past->tokens * past->width * group);
    machine->kernels->store(totals, heads * past->width, machine->dtype, outputs);
    return release(&scratch);
}

static void write_last_token(const Past *past, size_t item, const uint8_t *keys, const uint8_t *values) {
    size_t size = past->width * item, last = (past->tokens - 1) * size;
    for (ptrdiff_t head = 0; head < past->heads; head++) {
        memcpy(past->keys + head * past->key_stride + last, keys + head * size, size);
        memcpy(past->values + head * past->value_stride + last, values + head * size, size);
    }
}

bool run_attention_layer(const Machine *machine, const Matrix matrices[4], const void *hidden, const void *cos,
                         const void *sin, const Past *past, float scale, void *outputs) {
    int heads = matrices[0].format->outputs / past->width;
    size_t item = item_size(machine->dtype), head_size = past->width * item;
    Scratch scratch = {0};
    uint8_t *queries = take(&scratch, heads + 2 * past->heads, head_size);
    uint8_t *attended = take(&scratch, heads, head_size);
    if (scratch.failed) return release(&scratch);

    uint8_t *keys = queries + heads * head_size, *values = keys + past->heads * head_size;
    bool had_memory = run_linear(machine, &matrices[0], hidden, 1, queries) &&
                      run_linear(machine, &matrices[1], hidden, 1, keys) &&
                      run_linear(machine, &matrices[2], hidden, 1, values) &&
                      run_rotary(machine, queries, heads + past->heads, past->width, cos, sin);
    write_last_token(past, item, keys, values);
    had_memory = had_memory && run_attention(machine, queries, heads / past->heads, past, scale, attended) &&
                 run_linear(machine, &matrices[3], attended, 1, outputs);
    return release(&scratch) && had_memory;
}
