/* What AVX2 and AVX-512 do alike. */

#pragma once

#include <immintrin.h>

#include "vectors.h"

INLINE float from_float16(const uint8_t *bytes) { return _cvtsh_ss(LOAD(uint16_t, bytes)); }

/* 8 bytes hold 16 indexes into the table, the low half of each byte first. */
INLINE void look_up_nibbles(const uint8_t *bytes, const int8_t *table, int8_t *values) {
    __m128i low = _mm_loadl_epi64((const __m128i *)bytes);
    __m128i indexes = _mm_and_si128(_mm_unpacklo_epi8(low, _mm_srli_epi16(low, 4)), _mm_set1_epi8(15));
    _mm_storeu_si128((__m128i *)values, _mm_shuffle_epi8(LOAD(__m128i, table), indexes));
}

/* The byte shuffle that interleaves four bytes with the next four, and widens each to 16 bits. */
INLINE __m128i interleaving(char first) {
    return _mm_add_epi16(_mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1), _mm_set1_epi16(first));
}

/* Multiplying whole bytes saves masking their low halves. The sum fits in 32 bits for groups of up to 256. */
INLINE Ints low_sum(Ints of_bytes, Ints of_high_halves) { return of_bytes - 16 * of_high_halves; }
