/* What the instruction sets, the driver and the Python module share. */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TILE 32 /* the outputs that int4 stores together. Rows of inputs and of outputs are padded to it. */

/* These two are numbered as in formats.py. */
typedef enum { FLOAT32, BFLOAT16, INT8, INT4, FP8, W4A8, Q8_0, Q4_0, Q4_K, Q5_K, Q6_K } Encoding;
typedef enum { UNSCALED, BFLOAT16_PER_ROW, FLOAT32_PER_ROW, FLOAT32_FOR_ALL } Scaling;

typedef struct {
    int encoding;
    int outputs;
    int inputs;
    int group;    /* the inputs that share a scale, in INT4. In W4A8 they are 16. */
    int rotation; /* the inputs are rotated in runs of this size */
    int scaling;
    float factor; /* on every row's scale */
} Format;

typedef struct {
    const Format *format;
    const uint8_t *weight;
    const uint8_t *group_scales;
    const uint8_t *row_scales;
    const uint8_t *levels; /* W4A8's 16 float32 values, or NULL for -8 to 7 */
} Matrix;

/* A group of inputs is `step` times its 16-bit codes. */
typedef struct {
    float step;
    int32_t sum; /* of the codes */
} Rounding;

/* One row of inputs, and the outputs to which its matmul is added. INT4 reads the codes, and all others the values. */
typedef struct {
    const float *values;
    const int16_t *codes;
    const Rounding *roundings;
    float *outputs;
} Row;

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    /* Add outputs `start` to `stop`, which are multiples of TILE. A row's result does not depend on the other rows. */
    void (*multiply)(const Matrix *matrix, const Row *rows, int count, int start, int stop);
    /* One row of a packed matrix, before its row scale and rotation. */
    void (*unpack)(const Matrix *matrix, int start, int stop, int dtype, void *values);
    void (*load)(const void *source, int dtype, int size, float *values);
    void (*store)(const float *values, int size, int dtype, void *target);
    /* Leaves the error of the rounding in `values`. */
    void (*round)(float *values, int size, int group, int16_t *codes, Rounding *roundings);
    void (*rotate)(float *values, int size, int rotation);
    void (*swiglu)(const float *gate, const float *up, int size, float *values);
    void (*add_scaled)(const float *values, float scale, int size, float *totals);
    void (*normalize)(float *values, const float *weight, int size, float epsilon);
    void (*softmax)(float *scores, int size, float scale);
    void (*mix_values)(const uint8_t *values, int dtype, int tokens, int width, const float *weights, int heads,
                       float *totals);
} InstructionSet;

extern const InstructionSet AVX512_VNNI, AVX2, NEON;

static inline int padded(int size) { return (size + TILE - 1) / TILE * TILE; }

static inline size_t item_size(int dtype) { return dtype == FLOAT32 ? 4 : dtype == BFLOAT16 ? 2 : 1; }
