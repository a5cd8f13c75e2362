// The steps of bytes.h for Arm's NEON with dot products.
#pragma once

#include <arm_neon.h>

INLINE Bytes look_up(Bytes nibbles) {
    return (Bytes)vqtbl1q_u8((uint8x16_t){RUN_STARTS}, (uint8x16_t)nibbles);
}

INLINE Floats load_scales(const uint8_t *exponents) {
    uint32_t four;
    memcpy(&four, exponents, sizeof four);
    return (Floats)vshlq_n_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))), 23);
}

INLINE void narrow(const Ints wide[BLOCK / LANES], int8_t *to) {
    UNROLL for (int i = 0; i < BLOCK / LANES; i += 2)
        vst1_s8(to + i * LANES, vmovn_s16(vuzp1q_s16((int16x8_t)wide[i], (int16x8_t)wide[i + 1])));
}

// With its offset a weight is still below 128, so it may count as signed.
INLINE Ints accumulate(Ints sum, Bytes first, Bytes second, const Activations *a, int part) {
    int8x8_t quads = vld1_s8(a->values + 8 * part);
    int32x4_t half = vdotq_lane_s32((int32x4_t)sum, (int8x16_t)first, quads, 0);
    return (Ints)vdotq_lane_s32(half, (int8x16_t)second, quads, 1);
}
