/* The formats that are unpacked before they are multiplied. The Python classes of the same names describe them. */

#pragma once

#include "activations.h"

#define STRETCH 1024 /* the inputs that are unpacked at a time, so that they stay in the first cache */

/* W4A8's int8 code for each fp8 scale and each level. */
typedef struct {
    int8_t codes[256][16];
} Codebook;

static TARGET void fill_codebook(const Matrix *matrix, Codebook *codebook) {
    float levels[16];
    for (int level = 0; level < 16; level++) levels[level] = level - 8;
    if (matrix->levels) memcpy(levels, matrix->levels, sizeof levels);
    for (int bits = 0; bits < 256; bits++) {
        float scale = from_fp8(bits);
        for (int level = 0; level < 16; level++) {
            float code = __builtin_rintf(scale * levels[level]);
            code = code > -127 ? code : -127;
            codebook->codes[bits][level] = (int32_t)(code < 127 ? code : 127);
        }
    }
}

/* Where an input lies in a row. In GGUF's formats, it is the first of a block. */
INLINE size_t byte_offset(int encoding, size_t input) {
    switch (encoding) {
    case W4A8: return input / 2;
    case Q8_0: return input / 32 * 34;
    case Q4_0: return input / 32 * 18;
    case Q4_K: return input / 256 * 144;
    case Q5_K: return input / 256 * 176;
    case Q6_K: return input / 256 * 210;
    default: return input * item_size(encoding);
    }
}

INLINE const uint8_t *address_of(const Matrix *matrix, int output, int input) {
    const Format *format = matrix->format;
    size_t row_bytes = byte_offset(format->encoding, format->inputs);
    return matrix->weight + output * row_bytes + byte_offset(format->encoding, input);
}

INLINE void unpack_w4a8(const Matrix *matrix, const Codebook *codebook, int output, int start, int size,
                        int8_t *codes) {
    const uint8_t *bytes = address_of(matrix, output, start);
    const uint8_t *scales = matrix->group_scales + ((size_t)output * matrix->format->inputs + start) / 16;
    for (ptrdiff_t group = 0; group < size / 16; group++) {
        look_up_nibbles(bytes + 8 * group, codebook->codes[scales[group]], codes + 16 * group);
    }
}

/* 32 codes -> code * scale - offset */
INLINE void scale_codes(const void *codes, float scale, float offset, float *values) {
    UNROLLED for (int index = 0; index < 32; index += LANES) {
        Floats scaled = multiply_add(load_int8((const uint8_t *)codes + index), broadcast(scale), broadcast(-offset));
        memcpy(values + index, &scaled, sizeof scaled);
    }
}

typedef uint8_t Bytes __attribute__((vector_size(16)));

INLINE void unpack_q4_0(const uint8_t *block, float *values) {
    Bytes both = LOAD(Bytes, block + 2);
    Bytes codes[2] = {(both & 15) - 8, (both >> 4) - 8};
    scale_codes(codes, from_float16(block), 0, values);
}

/* Q4_K and Q5_K have 8 groups, each with a scale and an offset of 6 bits. */
INLINE void unpack_q4_k(const uint8_t *block, bool has_fifth_bit, float *values) {
    const uint8_t *factors = block + 4, *fifth_bits = block + 16, *nibbles = block + (has_fifth_bit ? 48 : 16);
    float block_scale = from_float16(block), block_offset = from_float16(block + 2);
    UNROLLED for (int group = 0; group < 8; group++) {
        int scale = group < 4 ? factors[group] & 63 : (factors[group + 4] & 15) | (factors[group - 4] >> 6) << 4;
        int offset = group < 4 ? factors[group + 4] & 63 : (factors[group + 4] >> 4) | (factors[group] >> 6) << 4;
        Bytes codes[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            codes[half] = LOAD(Bytes, nibbles + group / 2 * 32 + half * 16) >> (group % 2 * 4) & 15;
            if (has_fifth_bit) codes[half] |= (LOAD(Bytes, fifth_bits + half * 16) >> group & 1) << 4;
        }
        scale_codes(codes, block_scale * scale, block_offset * offset, values + 32 * group);
    }
}

INLINE void unpack_q6_k(const uint8_t *block, float *values) {
    float block_scale = from_float16(block + 208);
    UNROLLED for (int group = 0; group < 16; group++) {
        int half = group / 8, within = group % 8;
        Bytes low = LOAD(Bytes, block + half * 64 + within % 4 * 16) >> (within / 4 * 4) & 15;
        Bytes high = LOAD(Bytes, block + 128 + half * 32 + within % 2 * 16) >> (within / 2 * 2) & 3;
        Bytes codes = (low | high << 4) - 32;
        float scale = block_scale * (int8_t)block[192 + group];
        UNROLLED for (int index = 0; index < 16; index += LANES) {
            Floats scaled = load_int8((const uint8_t *)&codes + index) * scale;
            memcpy(values + 16 * group + index, &scaled, sizeof scaled);
        }
    }
}

static TARGET void unpack_floats(const Matrix *matrix, int output, int start, int size, float *restrict values) {
    const uint8_t *restrict bytes = address_of(matrix, output, start);
    switch (matrix->format->encoding) {
    case FP8:
        for (ptrdiff_t input = 0; input < size; input++) values[input] = from_fp8(bytes[input]);
        break;
    case Q8_0:
        for (int input = 0; input < size; input += 32, bytes += 34) {
            scale_codes(bytes + 2, from_float16(bytes), 0, values + input);
        }
        break;
    case Q4_0:
        for (int input = 0; input < size; input += 32, bytes += 18) unpack_q4_0(bytes, values + input);
        break;
    case Q4_K:
        for (int input = 0; input < size; input += 256, bytes += 144) unpack_q4_k(bytes, false, values + input);
        break;
    case Q5_K:
        for (int input = 0; input < size; input += 256, bytes += 176) unpack_q4_k(bytes, true, values + input);
        break;
    case Q6_K:
        for (int input = 0; input < size; input += 256, bytes += 210) unpack_q6_k(bytes, values + input);
        break;
    }
}

static TARGET void unpack(const Matrix *matrix, int first_output, int last_output, int dtype, void *target) {
    const Format *format = matrix->format;
    _Alignas(CACHE_LINE) float values[STRETCH];
    _Alignas(CACHE_LINE) int8_t codes[STRETCH];
    Codebook codebook;
    if (format->encoding == W4A8) fill_codebook(matrix, &codebook);
    for (int output = first_output; output < last_output; output++) {
        for (int start = 0; start < format->inputs; start += STRETCH) {
            int size = format->inputs - start < STRETCH ? format->inputs - start : STRETCH;
            if (format->encoding == W4A8) {
                unpack_w4a8(matrix, &codebook, output, start, size, codes);
                for (ptrdiff_t input = 0; input < size; input++) values[input] = codes[input];
            } else {
                unpack_floats(matrix, output, start, size, values);
            }
            store(values, size, dtype, target);
            target = (uint8_t *)target + size * item_size(dtype);
        }
    }
}
