/* One token's attention, apart from its scores, which are an ordinary matmul with the keys. */

#pragma once

#include "multiply.h"

#define TOKENS_AT_ONCE 64 /* their values stay in the first cache for all heads that share them */

/* The scores are padded. */
static TARGET void softmax(float *scores, int size, float scale) {
    float largest = scores[0] * scale;
    for (ptrdiff_t index = 0; index < size; index++) {
        largest = scores[index] * scale > largest ? scores[index] * scale : largest;
    }
    for (ptrdiff_t index = 0; index < size; index++) {
        float score = scores[index] * scale - largest;
        scores[index] = score == score ? exponential(score) : score;
    }
    memset(scores + size, 0, (padded(size) - size) * sizeof(float));
    Floats sums = {0};
    for (int index = 0; index < size; index += LANES) sums += LOAD(Floats, scores + index);
    float inverse = 1 / add_lanes(sums);
    for (ptrdiff_t index = 0; index < size; index++) scores[index] *= inverse;
}

INLINE void add_values(int dtype, const uint8_t *values, int tokens, int width, const float *weights, float *totals) {
    for (int channel = 0; channel < width; channel += TILE) {
        Floats sums[TILE_VECTORS];
        memcpy(sums, totals + channel, sizeof sums);
        for (size_t token = 0; token < (size_t)tokens; token++) {
            UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) {
                const uint8_t *bytes = values + (token * width + channel + vector * LANES) * item_size(dtype);
                sums[vector] = multiply_add(load_weights(dtype, bytes), broadcast(weights[token]), sums[vector]);
            }
        }
        memcpy(totals + channel, sums, sizeof sums);
    }
}

/* (heads, padded tokens) weights times (tokens, width) values, added to the totals. The width is a multiple of TILE. */
static TARGET void mix_values(const uint8_t *values, int dtype, int tokens, int width, const float *weights, int heads,
                              float *totals) {
    for (int first = 0; first < tokens; first += TOKENS_AT_ONCE) {
        int count = tokens - first < TOKENS_AT_ONCE ? tokens - first : TOKENS_AT_ONCE;
        const uint8_t *block = values + (size_t)first * width * item_size(dtype);
        for (size_t head = 0; head < (size_t)heads; head++) {
            const float *of_head = weights + head * padded(tokens) + first;
            if (dtype == BFLOAT16) {
                add_values(BFLOAT16, block, count, width, of_head, totals + head * width);
            } else {
                add_values(FLOAT32, block, count, width, of_head, totals + head * width);
            }
        }
    }
}
