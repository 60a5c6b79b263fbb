/* AVX2 with FMA. */

#if defined(__x86_64__)

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define MOST_ROWS 2
#define NAME AVX2
#define LABEL "avx2"

#include "x86.h"

static bool is_supported(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

INLINE Floats multiply_add(Floats left, Floats right, Floats total) { return _mm256_fmadd_ps(left, right, total); }

INLINE float add_lanes(Floats values) {
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE Floats load_int8(const uint8_t *bytes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes)));
}

INLINE Floats load_bfloat16(const uint8_t *bytes) {
    return (Floats)((Words)_mm256_cvtepu16_epi32(LOAD(__m128i, bytes)) << 16);
}

/* Two inputs of 16 bytes -> their bytes in 16 bits each: a lane for each column, and a vector for each 8 columns. */
INLINE void load_halves(const uint8_t *bytes, __m256i halves[2]) {
    __m256i quarters = _mm256_permutevar8x32_epi32(LOAD(__m256i, bytes), _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7));
    halves[0] = _mm256_shuffle_epi8(quarters, _mm256_broadcastsi128_si256(interleaving(0)));
    halves[1] = _mm256_shuffle_epi8(quarters, _mm256_broadcastsi128_si256(interleaving(8)));
}

INLINE void dot_int4(const uint8_t *weight, const Row *rows, int count, int start, int size,
                     Ints sums[][TILE_VECTORS]) {
    Ints whole[MOST_ROWS][2] = {0}, high[MOST_ROWS][2] = {0};
    for (ptrdiff_t first = 0; first < size; first += 4) {
        prefetch(weight + first * 16 + BYTES_AHEAD);
        UNROLLED for (ptrdiff_t input = first; input < first + 4; input += 2) {
            __m256i halves[2];
            load_halves(weight + input * 16, halves);
            UNROLLED for (int half = 0; half < 2; half++) {
                __m256i high_codes = _mm256_srli_epi16(halves[half], 4);
                UNROLLED for (int row = 0; row < count; row++) {
                    __m256i inputs = _mm256_set1_epi32(LOAD(int32_t, rows[row].codes + start + input));
                    whole[row][half] += (Ints)_mm256_madd_epi16(halves[half], inputs);
                    high[row][half] += (Ints)_mm256_madd_epi16(high_codes, inputs);
                }
            }
        }
    }
    UNROLLED for (int row = 0; row < count; row++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            sums[row][half] = low_sum(whole[row][half], high[row][half]);
            sums[row][2 + half] = high[row][half];
        }
    }
}

#include "instruction_set.h"

#endif
