// The integer steps of the MXFP6 matmul. Each kind of processor has a header that defines them.
//
// A vector of weights is LANES columns by 4 depths, as bytes that are WEIGHT_OFFSET too large.
#pragma once

#if defined(__ARM_FEATURE_DOTPROD) && defined(__aarch64__)
#define LANES 4
#endif
#include "kernel.h"

// A panel is 16 columns, and a part is 8 of a block's 32 depths.
enum { PANEL = 16, VECTORS = PANEL / LANES, PARTS = 4, WEIGHT_OFFSET = 64 };
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

// A block of activations as int8, and what undoes the weights' offset in their products.
typedef struct {
    union { int8_t values[BLOCK]; int32_t quads[BLOCK / 4]; };
    int32_t undo[PARTS];
    float scale;
} Activations;

// The 64 values of E2M3, in eighths, are 16 runs of 4 that step by 4. So an element is a nibble
// that picks where its run starts, and 2 bits of steps. mxfp6.py has the same table.
#define RUN_STARTS 64, 65, 66, 67, 80, 82, 96, 112, 52, 51, 50, 49, 36, 34, 20, 4

// Each array is 8 columns by 4 depths. The other 8 columns are in the high nibbles. `steps` has
// both halves of the first 4 depths in its low bits, and then those of the other 4.
typedef struct { uint8_t nibbles[2][32], steps[32]; } Part;

// What each header defines. `spread` gives vector `at` of a panel from one of a Part's arrays, with
// the first 8 columns shifted right by `low` bits and the others by `high`. -2 shifts left.
INLINE Bytes spread(const uint8_t *from, int at, int low, int high);
INLINE Bytes look_up(Bytes nibbles);
INLINE Floats load_scales(const uint8_t *exponents);
INLINE void narrow(const Ints wide[BLOCK / LANES], int8_t *to);
// `accumulate` adds a part, whose vectors are `first` and `second`, to a sum from `first_sum`.
INLINE void prepare_undo(Activations *a);
INLINE Ints first_sum(const Activations *a);
INLINE Ints accumulate(Ints sum, Bytes first, Bytes second, const Activations *a, int part);

#if LANES == 4
#include "bytes_neon.h"
#elif defined(__AVX2__)
#include "bytes_x86.h"
#else
#include "bytes_scalar.h"
#endif

#if LANES < 16
INLINE Bytes spread(const uint8_t *from, int at, int low, int high) {
    Shorts bits = *(const Shorts *)(from + at * LANES % 8 * 4);
    int shift = at * LANES < 8 ? low : high;
    return (Bytes)(shift < 0 ? bits << -shift : bits >> shift);
}
#endif

#ifndef UNDOES_EACH_PART
INLINE void prepare_undo(Activations *a) {
    int32_t sum = 0;
    for (int i = 0; i < BLOCK; i++) sum += a->values[i];
    a->undo[0] = -WEIGHT_OFFSET * sum;
}
INLINE Ints first_sum(const Activations *a) { return (Ints){0} + a->undo[0]; }
#endif
