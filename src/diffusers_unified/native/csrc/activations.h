/* The work on one row of activations. These are plain loops, which the compiler vectorises. */

#pragma once

#include "vectors.h"

#define LARGEST_CODE 32767

static TARGET void load(const void *restrict source, int dtype, int size, float *restrict values) {
    if (dtype == FLOAT32) {
        memcpy(values, source, size * sizeof(float));
        return;
    }
    for (ptrdiff_t index = 0; index < size; index++) values[index] = from_bfloat16((const uint8_t *)source + 2 * index);
}

static TARGET void store(const float *restrict values, int size, int dtype, void *restrict target) {
    if (dtype == FLOAT32) {
        memcpy(target, values, size * sizeof(float));
        return;
    }
    for (ptrdiff_t index = 0; index < size; index++) ((uint16_t *)target)[index] = to_bfloat16(values[index]);
}

/* Compared as integers, a NaN is the largest, so it reaches the outputs through the step. */
INLINE float largest_magnitude(const float *values, int size) {
    uint32_t largest = to_bits(1e-30f);
    for (ptrdiff_t index = 0; index < size; index++) {
        uint32_t magnitude = to_bits(values[index]) & 0x7FFFFFFF;
        largest = magnitude > largest ? magnitude : largest;
    }
    return from_bits(largest);
}

static TARGET void round_groups(float *restrict values, int size, int group, int16_t *restrict codes,
                                Rounding *restrict roundings) {
    for (int start = 0; start < size; start += group, values += group, codes += group) {
        float step = largest_magnitude(values, group) / LARGEST_CODE;
        float inverse = 1 / step;
        int32_t sum = 0;
        for (ptrdiff_t index = 0; index < group; index++) {
            float rounded = __builtin_rintf(values[index] * inverse);
            rounded = rounded == rounded ? rounded : 0; /* a NaN has no integer */
            codes[index] = (int32_t)rounded;
            sum += (int32_t)rounded;
            values[index] = __builtin_fmaf(-rounded, step, values[index]);
        }
        *roundings++ = (Rounding){step, sum};
    }
}

INLINE void rotate_quarters(float *restrict a, float *restrict b, float *restrict c, float *restrict d, int size) {
    for (ptrdiff_t index = 0; index < size; index++) {
        float half_sum = (a[index] + b[index] + c[index] + d[index]) / 2;
        float first = a[index], second = b[index];
        a[index] = half_sum - d[index];
        b[index] = half_sum - c[index];
        c[index] = half_sum - second;
        d[index] = half_sum - first;
    }
}

/* The Kronecker power of the 4 x 4 matrix of halves that are negative on its anti-diagonal, a factor at a time. */
static TARGET void rotate(float *values, int size, int rotation) {
    for (int quarter = 1; quarter < rotation; quarter *= 4) {
        for (float *run = values; run < values + size; run += 4 * quarter) {
            rotate_quarters(run, run + quarter, run + 2 * quarter, run + 3 * quarter, quarter);
        }
    }
}

/* 2^n times a Taylor series of the rest, to float32's precision. The C library's exp would not be vectorised. */
INLINE float exponential(float value) {
    value = value > -87 ? value : -87;
    value = value < 88 ? value : 88;
    float power = __builtin_rintf(value * 1.44269504f);
    float rest = value - power * 0.693359375f + power * 2.12194440e-4f; /* ln 2 in two parts */
    float series = 1;
    UNROLLED for (int term = 7; term > 0; term--) series = 1 + series * rest * (1.0f / term);
    return series * from_bits((uint32_t)((int32_t)power + 127) << 23);
}

static TARGET void swiglu(const float *restrict gate, const float *restrict up, int size, float *restrict values) {
    for (ptrdiff_t index = 0; index < size; index++) {
        values[index] = gate[index] / (1 + exponential(-gate[index])) * up[index];
    }
}

static TARGET void add_scaled(const float *restrict values, float scale, int size, float *restrict totals) {
    for (ptrdiff_t index = 0; index < size; index++) totals[index] += values[index] * scale;
}

/* RMSNorm. The values are padded with zeros. */
static TARGET void normalize(float *restrict values, const float *restrict weight, int size, float epsilon) {
    Floats squares = {0};
    for (int index = 0; index < size; index += LANES) {
        Floats vector = LOAD(Floats, values + index);
        squares = multiply_add(vector, vector, squares);
    }
    float scale = 1 / __builtin_sqrtf(add_lanes(squares) / size + epsilon);
    for (ptrdiff_t index = 0; index < size; index++) values[index] *= scale * weight[index];
}
