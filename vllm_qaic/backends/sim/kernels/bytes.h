// The integer steps of the MXFP6 matmul: for AVX2, with or without VNNI, and for any other CPU.
//
// A vector of weights is 8 columns by 4 depths, as bytes that are WEIGHT_OFFSET too large.
#pragma once

#define LANES 8
#include "kernel.h"

enum { WEIGHT_OFFSET = 64 };
typedef uint8_t Bytes __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(32), aligned(1), may_alias));

// A block of activations as int8, and what undoes the weights' offset in their products.
typedef struct {
    union { int8_t values[BLOCK]; int32_t quads[BLOCK / 4]; };
    int32_t undo[4];
    float scale;
} Activations;

// The 64 values of E2M3, in eighths, are 16 runs of 4 that step by 4. So an element is a nibble
// that picks where its run starts, and 2 bits of steps. mxfp6.py has the same table.
#define RUN_STARTS 64, 65, 66, 67, 80, 82, 96, 112, 52, 51, 50, 49, 36, 34, 20, 4
static const Bytes STARTS = {RUN_STARTS, RUN_STARTS};

#ifdef __AVX2__
#include <immintrin.h>
#define RAW(x) ((__m256i)(x))
INLINE Bytes look_up(Bytes nibbles) { return (Bytes)_mm256_shuffle_epi8(RAW(STARTS), RAW(nibbles)); }
INLINE Floats load_scales(const uint8_t *exponents) {
    return (Floats)((Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)exponents)) << 23);
}
INLINE void narrow(const Ints wide[4], int8_t *to) {
    __m256i packed = _mm256_packs_epi16(
        _mm256_packs_epi32(RAW(wide[0]), RAW(wide[1])), _mm256_packs_epi32(RAW(wide[2]), RAW(wide[3])));
    *(Ints *)to = (Ints)_mm256_permutevar8x32_epi32(packed, RAW(((Ints){0, 4, 1, 5, 2, 6, 3, 7})));
}
#else
INLINE Bytes look_up(Bytes nibbles) {
    for (int i = 0; i < 32; i++) nibbles[i] = STARTS[nibbles[i]];
    return nibbles;
}
INLINE Floats load_scales(const uint8_t *exponents) {
    Ints bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = exponents[lane] << 23;
    return (Floats)bits;
}
INLINE void narrow(const Ints wide[4], int8_t *to) {
    for (int i = 0; i < BLOCK; i++) to[i] = wide[i / LANES][i % LANES];
}
#endif

#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
#define DOT_QUADS _mm256_dpbusd_epi32
#elif defined(__AVXVNNI__)
#define DOT_QUADS _mm256_dpbusd_avx_epi32
#endif

// `accumulate` adds depths [8 * part, 8 * part + 8) to a sum that began as `first_sum`.
#if defined(__AVX2__) && !defined(DOT_QUADS)
// Four products of a true weight (at most 60) and an activation fit in 16 bits. So two multiplies
// are added in 16 bits, where any overflow wraps back as the offset comes off, and widened once.
INLINE void prepare_undo(Activations *a) {
    for (int part = 0; part < 4; part++) {
        const int8_t *v = a->values + 8 * part;
        uint16_t low = -WEIGHT_OFFSET * (v[0] + v[1] + v[4] + v[5]);
        uint16_t high = -WEIGHT_OFFSET * (v[2] + v[3] + v[6] + v[7]);
        a->undo[part] = low | (uint32_t)high << 16;
    }
}
INLINE Ints first_sum(const Activations *a) { return (Ints){0}; }
INLINE Ints accumulate(Ints sum, Bytes first, Bytes second, const Activations *a, int part) {
    Shorts pairs = (Shorts)_mm256_maddubs_epi16(RAW(first), _mm256_set1_epi32(a->quads[2 * part]));
    pairs += (Shorts)_mm256_maddubs_epi16(RAW(second), _mm256_set1_epi32(a->quads[2 * part + 1]));
    pairs += (Shorts)_mm256_set1_epi32(a->undo[part]);
    sum += (Ints)_mm256_madd_epi16(RAW(pairs), _mm256_set1_epi16(1));
    // Left alone, the compiler reorders these additions and runs out of registers.
    __asm__("" : "+x"(sum));
    return sum;
}
#else
INLINE void prepare_undo(Activations *a) {
    int32_t sum = 0;
    for (int i = 0; i < BLOCK; i++) sum += a->values[i];
    a->undo[0] = -WEIGHT_OFFSET * sum;
}
INLINE Ints first_sum(const Activations *a) { return (Ints){0} + a->undo[0]; }
INLINE Ints accumulate(Ints sum, Bytes first, Bytes second, const Activations *a, int part) {
#ifdef DOT_QUADS
    __m256i half = DOT_QUADS(RAW(sum), RAW(first), _mm256_set1_epi32(a->quads[2 * part]));
    return (Ints)DOT_QUADS(half, RAW(second), _mm256_set1_epi32(a->quads[2 * part + 1]));
#else
    const int8_t *v = a->values + 8 * part;
    for (int i = 0; i < 32; i++) sum[i / 4] += first[i] * v[i % 4] + second[i] * v[4 + i % 4];
    return sum;
#endif
}
#endif
