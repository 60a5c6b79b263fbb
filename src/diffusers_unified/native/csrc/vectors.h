/* Vectors of LANES values, and scalars from their bits. An instruction set first defines LANES and TARGET. */

#pragma once

#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")
#define TILE_VECTORS (TILE / LANES)
#define CACHE_LINE 64
#define BYTES_AHEAD 16384 /* of int4's codes */

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

/* A file's tensors need not be aligned, so every load is a copy. */
#define LOAD(Type, address) ({ Type loaded; memcpy(&loaded, (address), sizeof loaded); loaded; })

/* AMD's processors read fastest into the first cache. Others can wait for more lines at a time in the second. */
INLINE bool prefetches_into_first_cache(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

/* Any address is safe. */
INLINE void prefetch(const uint8_t *address) {
    if (prefetches_into_first_cache()) {
        __builtin_prefetch(address, 0, 3);
    } else {
        __builtin_prefetch(address, 0, 2);
    }
}

INLINE Floats broadcast(float value) { return value - (Floats){0}; }

INLINE float from_bits(uint32_t bits) { return LOAD(float, &bits); }

INLINE uint32_t to_bits(float value) { return LOAD(uint32_t, &value); }

INLINE float from_bfloat16(const uint8_t *bytes) { return from_bits((uint32_t)LOAD(uint16_t, bytes) << 16); }

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = to_bits(value);
    uint32_t to_nearest_even = 0x7FFF + (bits >> 16 & 1);
    return value != value ? 0x7FC0 : (bits + to_nearest_even) >> 16;
}

/* e4m3, which has no infinity. No subnormal float32 arises, as those are slow or flushed to zero. */
INLINE float from_fp8(uint8_t byte) {
    int32_t magnitude = byte & 0x7F;
    uint32_t normal = (magnitude << 20) + (120 << 23);
    uint32_t subnormal = to_bits(magnitude * 0x1p-9f);
    uint32_t bits = magnitude < 8 ? subnormal : normal;
    bits = magnitude == 0x7F ? 0x7FC00000 : bits;
    return from_bits(bits | (uint32_t)(byte & 0x80) << 24);
}
