/* Matmuls of a few rows. Reading the weights bounds them, so each loop asks for its bytes well before it needs them. */

#pragma once

#include "unpack.h"

#define BLOCK 4 /* the rows of weights that share each load of the inputs */

/* Run the statement for the rows in runs of MOST_ROWS. `run` is a constant there, so the sums stay in registers. */
#define FOR_RUNS_OF_ROWS(count, statement)                                                                             \
    for (int first = 0; first < (count); first += MOST_ROWS) {                                                         \
        int left = (count) - first;                                                                                    \
        if (left >= MOST_ROWS) { const int run = MOST_ROWS; statement; }                                               \
        else if (left == 1) { const int run = 1; statement; }                                                          \
        else if (MOST_ROWS > 2 && left == 2) { const int run = 2; statement; }                                         \
        else if (MOST_ROWS > 3 && left == 3) { const int run = MOST_ROWS - 1; statement; }                             \
    }

/* A weight is (code - 8) * scale + centre. The codes' dot product with the rounded inputs is exact. */
INLINE void multiply_int4_tile(const Matrix *matrix, const Row *rows, int count, int output) {
    const Format *format = matrix->format;
    int inputs = padded(format->inputs), groups = inputs / format->group;
    size_t group_stride = 4 * (size_t)padded(format->outputs);
    const uint8_t *weight = matrix->weight + (size_t)output * inputs / 2;
    const uint8_t *scales = matrix->group_scales + 4 * (size_t)output;
    Floats totals[MOST_ROWS][TILE_VECTORS] = {0};
    for (int group = 0; group < groups; group++) {
        /* A tile's scales lie far apart, where the processor does not look for them by itself. */
        const uint8_t *of_next_tile = scales + group * group_stride + 4 * TILE;
        prefetch(of_next_tile + CACHE_LINE - 1);
        prefetch(of_next_tile + 2 * CACHE_LINE - 1);

        int start = group * format->group;
        Ints sums[MOST_ROWS][TILE_VECTORS];
        dot_int4(weight + 16 * (size_t)start, rows, count, start, format->group, sums);
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) {
            Words pairs = LOAD(Words, scales + group * group_stride + vector * sizeof(Words));
            Floats scale = (Floats)(pairs << 16), centre = (Floats)(pairs & 0xFFFF0000);
            UNROLLED for (int row = 0; row < count; row++) {
                Rounding rounding = rows[row].roundings[group];
                Floats dot = __builtin_convertvector(sums[row][vector] - 8 * rounding.sum, Floats);
                Floats in_steps = multiply_add(dot, scale, centre * (float)rounding.sum);
                totals[row][vector] = multiply_add(in_steps, broadcast(rounding.step), totals[row][vector]);
            }
        }
    }
    UNROLLED for (int row = 0; row < count; row++) {
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) {
            float *outputs = rows[row].outputs + output + vector * LANES;
            Floats added = LOAD(Floats, outputs) + totals[row][vector];
            memcpy(outputs, &added, sizeof added);
        }
    }
}

/* Rows of weights, or a stretch of them, in one of the three encodings that are loaded directly. */
typedef struct {
    const uint8_t *weights[BLOCK];
    float scales[BLOCK];
    int output;
    int start;
    int size;
} Block;

INLINE Floats load_weights(int encoding, const uint8_t *bytes) {
    return encoding == INT8 ? load_int8(bytes) : encoding == BFLOAT16 ? load_bfloat16(bytes) : LOAD(Floats, bytes);
}

INLINE void add_vectors(int encoding, const uint8_t *const weights[BLOCK], ptrdiff_t offset, const Row *rows, int count,
                        ptrdiff_t input, Floats sums[][BLOCK]) {
    UNROLLED for (int line = 0; line < BLOCK; line++) {
        Floats values = load_weights(encoding, weights[line] + offset);
        UNROLLED for (int row = 0; row < count; row++) {
            sums[row][line] = multiply_add(values, LOAD(Floats, rows[row].values + input), sums[row][line]);
        }
    }
}

/* `next` is the block that follows in memory, or NULL. */
INLINE void multiply_block(int encoding, const Block *block, const uint8_t *next, const Row *rows, int count) {
    const ptrdiff_t item = item_size(encoding), per_line = CACHE_LINE / item;
    Floats sums[MOST_ROWS][BLOCK] = {0};
    ptrdiff_t input = 0;
    for (; input + per_line <= block->size; input += per_line) {
        UNROLLED for (int line = 0; line < BLOCK; line++) {
            if (next) prefetch(next + input * item * BLOCK + line * CACHE_LINE);
        }
        UNROLLED for (ptrdiff_t lane = 0; lane < per_line; lane += LANES) {
            ptrdiff_t first = input + lane;
            add_vectors(encoding, block->weights, first * item, rows, count, block->start + first, sums);
        }
    }
    for (; input < block->size; input += LANES) { /* through a copy, so that nothing is read beyond the matrix */
        ptrdiff_t size = block->size - input < LANES ? block->size - input : LANES;
        uint8_t copies[BLOCK][sizeof(Floats)] = {0};
        const uint8_t *weights[BLOCK];
        for (int line = 0; line < BLOCK; line++) {
            weights[line] = memcpy(copies[line], block->weights[line] + input * item, size * item);
        }
        add_vectors(encoding, weights, 0, rows, count, block->start + input, sums);
    }
    UNROLLED for (int row = 0; row < count; row++) {
        UNROLLED for (int line = 0; line < BLOCK; line++) {
            float *output = rows[row].outputs + block->output + line;
            *output = __builtin_fmaf(add_lanes(sums[row][line]), block->scales[line], *output);
        }
    }
}

static TARGET void multiply_rows(int encoding, const Block *block, const uint8_t *next, const Row *rows, int count) {
    if (encoding == INT8) {
        FOR_RUNS_OF_ROWS(count, multiply_block(INT8, block, first ? NULL : next, rows + first, run))
    } else if (encoding == BFLOAT16) {
        FOR_RUNS_OF_ROWS(count, multiply_block(BFLOAT16, block, first ? NULL : next, rows + first, run))
    } else {
        FOR_RUNS_OF_ROWS(count, multiply_block(FLOAT32, block, first ? NULL : next, rows + first, run))
    }
}

INLINE float row_scale(const Matrix *matrix, size_t output) {
    float factor = matrix->format->factor;
    switch (matrix->format->scaling) {
    case BFLOAT16_PER_ROW: return factor * from_bfloat16(matrix->row_scales + 2 * output);
    case FLOAT32_PER_ROW: return factor * LOAD(float, matrix->row_scales + 4 * output);
    case FLOAT32_FOR_ALL: return factor * LOAD(float, matrix->row_scales);
    default: return factor;
    }
}

/* The last block repeats the matrix's last row. Those results fall into the outputs' padding. */
INLINE int output_of(const Matrix *matrix, const Block *block, int line) {
    return block->output + line < matrix->format->outputs ? block->output + line : matrix->format->outputs - 1;
}

INLINE void multiply_unpacked(const Matrix *matrix, const Codebook *codebook, Block block, const Row *rows, int count) {
    const Format *format = matrix->format;
    _Alignas(CACHE_LINE) float stretches[BLOCK][STRETCH];
    for (block.start = 0; block.start < format->inputs; block.start += STRETCH) {
        block.size = format->inputs - block.start < STRETCH ? format->inputs - block.start : STRETCH;
        for (int line = 0; line < BLOCK; line++) {
            const uint8_t *next = address_of(matrix, block.output + BLOCK + line, block.start);
            size_t bytes = byte_offset(format->encoding, block.size);
            for (size_t offset = 0; offset < bytes; offset += CACHE_LINE) prefetch(next + offset);

            int output = output_of(matrix, &block, line);
            if (format->encoding == W4A8) {
                unpack_w4a8(matrix, codebook, output, block.start, block.size, (int8_t *)stretches[line]);
            } else {
                unpack_floats(matrix, output, block.start, block.size, stretches[line]);
            }
            block.weights[line] = (const uint8_t *)stretches[line];
        }
        multiply_rows(format->encoding == W4A8 ? INT8 : FLOAT32, &block, NULL, rows, count);
    }
}

static TARGET void multiply(const Matrix *matrix, const Row *rows, int count, int start, int stop) {
    const Format *format = matrix->format;
    if (format->encoding == INT4) {
        for (int output = start; output < stop; output += TILE) {
            FOR_RUNS_OF_ROWS(count, multiply_int4_tile(matrix, rows + first, run, output))
        }
        return;
    }
    Codebook codebook;
    if (format->encoding == W4A8) fill_codebook(matrix, &codebook);
    for (int output = start; output < stop && output < format->outputs; output += BLOCK) {
        Block block = {.output = output, .size = format->inputs};
        for (int line = 0; line < BLOCK; line++) {
            block.weights[line] = address_of(matrix, output_of(matrix, &block, line), 0);
            block.scales[line] = row_scale(matrix, output_of(matrix, &block, line));
        }
        if (format->encoding == FLOAT32 || format->encoding == BFLOAT16 || format->encoding == INT8) {
            multiply_rows(format->encoding, &block, address_of(matrix, output + BLOCK, 0), rows, count);
        } else {
            multiply_unpacked(matrix, &codebook, block, rows, count);
        }
    }
}
