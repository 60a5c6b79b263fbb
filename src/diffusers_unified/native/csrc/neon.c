/* NEON, which every 64-bit Arm processor has. */

#if defined(__aarch64__)

#define TARGET
#define LANES 4
#define MOST_ROWS 2
#define NAME NEON
#define LABEL "neon"

#include <arm_neon.h>

#include "vectors.h"

static bool is_supported(void) { return true; }

INLINE Floats multiply_add(Floats left, Floats right, Floats total) { return vfmaq_f32(total, left, right); }

INLINE float add_lanes(Floats values) { return vaddvq_f32(values); }

INLINE float from_float16(const uint8_t *bytes) { return LOAD(__fp16, bytes); }

INLINE Floats load_int8(const uint8_t *bytes) {
    int8x8_t codes = vreinterpret_s8_s32(vdup_n_s32(LOAD(int32_t, bytes)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(codes))));
}

INLINE Floats load_bfloat16(const uint8_t *bytes) {
    return vreinterpretq_f32_u32(vshll_n_u16(LOAD(uint16x4_t, bytes), 16));
}

/* 8 bytes hold 16 indexes into the table, the low half of each byte first. */
INLINE void look_up_nibbles(const uint8_t *bytes, const int8_t *table, int8_t *values) {
    uint8x8_t both = vld1_u8(bytes);
    uint8x8x2_t indexes = vzip_u8(vand_u8(both, vdup_n_u8(15)), vshr_n_u8(both, 4));
    vst1q_s8(values, vqtbl1q_s8(vld1q_s8(table), vcombine_u8(indexes.val[0], indexes.val[1])));
}

INLINE void dot_int4(const uint8_t *weight, const Row *rows, int count, int start, int size,
                     Ints sums[][TILE_VECTORS]) {
    int32x4_t totals[MOST_ROWS][TILE_VECTORS] = {0};
    for (int input = 0; input < size; input++) {
        prefetch(weight + input * 16 + BYTES_AHEAD);
        uint8x16_t bytes = vld1q_u8(weight + input * 16);
        uint16x8_t first = vmovl_u8(vget_low_u8(bytes)), last = vmovl_high_u8(bytes);
        uint16x8_t eighths[4] = {first & 15, last & 15, first >> 4, last >> 4};
        UNROLLED for (int row = 0; row < count; row++) {
            int16_t value = rows[row].codes[start + input];
            UNROLLED for (int eighth = 0; eighth < 4; eighth++) {
                int16x8_t codes = vreinterpretq_s16_u16(eighths[eighth]);
                totals[row][2 * eighth] = vmlal_n_s16(totals[row][2 * eighth], vget_low_s16(codes), value);
                totals[row][2 * eighth + 1] = vmlal_high_n_s16(totals[row][2 * eighth + 1], codes, value);
            }
        }
    }
    UNROLLED for (int row = 0; row < count; row++) {
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) sums[row][vector] = totals[row][vector];
    }
}

#include "instruction_set.h"

#endif
