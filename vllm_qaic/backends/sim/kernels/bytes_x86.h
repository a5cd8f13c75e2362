// The steps of bytes.h for AVX2 and for AVX-512, each with or without VNNI.
#pragma once

#include <immintrin.h>

#if LANES == 16
#define OP(name) _mm512_##name
#define RAW(x) ((__m512i)(x))
#define STARTS (Bytes){RUN_STARTS, RUN_STARTS, RUN_STARTS, RUN_STARTS}
#define EIGHT(x) x, x, x, x, x, x, x, x
#ifdef __AVX512VNNI__
#define DOT_QUADS _mm512_dpbusd_epi32
#endif

// The caller masks off the bits that a rotation brings in.
INLINE Bytes spread(const uint8_t *from, int at, int low, int high) {
    __m512i twice = _mm512_broadcast_i64x4(_mm256_loadu_si256((const void *)from));
    return (Bytes)_mm512_rorv_epi32(twice, RAW(((Ints){EIGHT(low & 31), EIGHT(high & 31)})));
}
INLINE Floats load_scales(const uint8_t *exponents) {
    return (Floats)((Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)exponents)) << 23);
}
INLINE void narrow(const Ints wide[2], int8_t *to) {
    // One store, since a load that spans two would wait for both to reach the cache.
    _mm256_storeu_si256((void *)to, _mm256_set_m128i(_mm512_cvtsepi32_epi8(RAW(wide[1])), _mm512_cvtsepi32_epi8(RAW(wide[0]))));
}
#else
#define OP(name) _mm256_##name
#define RAW(x) ((__m256i)(x))
#define STARTS (Bytes){RUN_STARTS, RUN_STARTS}
#ifdef __AVXVNNI__
#define DOT_QUADS _mm256_dpbusd_avx_epi32
#endif

INLINE Floats load_scales(const uint8_t *exponents) {
    return (Floats)((Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)exponents)) << 23);
}
INLINE void narrow(const Ints wide[4], int8_t *to) {
    __m256i packed = _mm256_packs_epi16(
        _mm256_packs_epi32(RAW(wide[0]), RAW(wide[1])), _mm256_packs_epi32(RAW(wide[2]), RAW(wide[3])));
    *(Ints *)to = (Ints)_mm256_permutevar8x32_epi32(packed, RAW(((Ints){0, 4, 1, 5, 2, 6, 3, 7})));
}
#endif

INLINE Bytes look_up(Bytes nibbles) { return (Bytes)OP(shuffle_epi8)(RAW(STARTS), RAW(nibbles)); }

#ifdef DOT_QUADS
INLINE Ints accumulate(Ints sum, Bytes first, Bytes second, const Activations *a, int part) {
    sum = (Ints)DOT_QUADS(RAW(sum), RAW(first), OP(set1_epi32)(a->quads[2 * part]));
    return (Ints)DOT_QUADS(RAW(sum), RAW(second), OP(set1_epi32)(a->quads[2 * part + 1]));
}
#else
// Four products of a true weight (at most 60) and an activation fit in 16 bits. So two multiplies
// are added in 16 bits, where any overflow wraps back as the offset comes off, and widened once.
#define UNDOES_EACH_PART
INLINE void prepare_undo(Activations *a) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(WEIGHT_OFFSET), _mm256_loadu_si256((void *)a->values));
    pairs = _mm256_sub_epi16(_mm256_setzero_si256(), _mm256_add_epi16(pairs, _mm256_srli_epi64(pairs, 32)));
    pairs = _mm256_permutevar8x32_epi32(pairs, _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0));
    _mm_storeu_si128((void *)a->undo, _mm256_castsi256_si128(pairs));
}
INLINE Ints first_sum(const Activations *a) { return (Ints){0}; }
INLINE Ints accumulate(Ints sum, Bytes first, Bytes second, const Activations *a, int part) {
    Shorts pairs = (Shorts)OP(maddubs_epi16)(RAW(first), OP(set1_epi32)(a->quads[2 * part]));
    pairs += (Shorts)OP(maddubs_epi16)(RAW(second), OP(set1_epi32)(a->quads[2 * part + 1]));
    pairs += (Shorts)OP(set1_epi32)(a->undo[part]);
    sum += (Ints)OP(madd_epi16)(RAW(pairs), OP(set1_epi16)(1));
#if LANES == 8
    // Left alone, the compiler reorders these additions and runs out of registers.
    __asm__("" : "+x"(sum));
#endif
    return sum;
}
#endif
