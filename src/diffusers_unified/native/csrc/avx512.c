/* AVX-512 with VNNI. */

#if defined(__x86_64__)

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")))
#define LANES 16
#define MOST_ROWS 4
#define NAME AVX512_VNNI
#define LABEL "avx512_vnni"

#include "x86.h"

static bool is_supported(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

INLINE Floats multiply_add(Floats left, Floats right, Floats total) { return _mm512_fmadd_ps(left, right, total); }

INLINE float add_lanes(Floats values) { return _mm512_reduce_add_ps(values); }

INLINE Floats load_int8(const uint8_t *bytes) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(LOAD(__m128i, bytes))); }

INLINE Floats load_bfloat16(const uint8_t *bytes) {
    return (Floats)((Words)_mm512_cvtepu16_epi32(LOAD(__m256i, bytes)) << 16);
}

/* Four inputs of 16 bytes -> their bytes in 16 bits each: a lane for each column, and a vector for each two inputs. */
INLINE void load_pairs(const uint8_t *bytes, __m512i pairs[2]) {
    const __m512i by_quarter = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m512i quarters = _mm512_permutexvar_epi32(by_quarter, LOAD(__m512i, bytes));
    pairs[0] = _mm512_shuffle_epi8(quarters, _mm512_broadcast_i32x4(interleaving(0)));
    pairs[1] = _mm512_shuffle_epi8(quarters, _mm512_broadcast_i32x4(interleaving(8)));
}

INLINE void dot_int4(const uint8_t *weight, const Row *rows, int count, int start, int size,
                     Ints sums[][TILE_VECTORS]) {
    __m512i whole[MOST_ROWS][2] = {0}, high[MOST_ROWS][2] = {0};
    for (ptrdiff_t first = 0; first < size; first += 16) {
        UNROLLED for (ptrdiff_t input = first; input < first + 16; input += 4) {
            prefetch(weight + input * 16 + BYTES_AHEAD);
            __m512i pairs[2];
            load_pairs(weight + input * 16, pairs);
            UNROLLED for (int pair = 0; pair < 2; pair++) {
                __m512i high_codes = _mm512_srli_epi16(pairs[pair], 4);
                UNROLLED for (int row = 0; row < count; row++) {
                    __m512i inputs = _mm512_set1_epi32(LOAD(int32_t, rows[row].codes + start + input + 2 * pair));
                    whole[row][pair] = _mm512_dpwssd_epi32(whole[row][pair], pairs[pair], inputs);
                    high[row][pair] = _mm512_dpwssd_epi32(high[row][pair], high_codes, inputs);
                }
            }
        }
    }
    UNROLLED for (int row = 0; row < count; row++) {
        sums[row][1] = (Ints)high[row][0] + (Ints)high[row][1];
        sums[row][0] = low_sum((Ints)whole[row][0] + (Ints)whole[row][1], sums[row][1]);
    }
}

#include "instruction_set.h"

#endif
