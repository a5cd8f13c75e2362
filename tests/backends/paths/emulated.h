// Stands in for immintrin.h with SIMDe's portable forms, since qemu has neither AVX-512 nor VNNI.
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <math.h>
#include <simde/x86/avx512.h>
#define _IMMINTRIN_H_INCLUDED
#define __IMMINTRIN_H

#define __AVX2__ 1
#ifdef WIDE
#define __AVX512BW__ 1
#endif
#ifdef VNNI
#define __AVX512VNNI__ 1
#define __AVXVNNI__ 1
#endif

// Debian 12's SIMDe lacks these, or has a wrong alias.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm256_dpbusd_avx_epi32
#undef _mm512_reduce_max_ps
#undef _mm512_reduce_add_ps
#undef _mm512_cvtepu8_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_reduce_max_ps(x) ({ float m = (x)[0]; for (int i = 1; i < 16; i++) m = fmaxf(m, (x)[i]); m; })
#define _mm512_reduce_add_ps(x) ({ float s = 0; for (int i = 0; i < 16; i++) s += (x)[i]; s; })
typedef unsigned char SixteenBytes __attribute__((vector_size(16)));
typedef int SixteenInts __attribute__((vector_size(64)));
#define _mm512_cvtepu8_epi32(x) __builtin_convertvector((SixteenBytes)(x), SixteenInts)
