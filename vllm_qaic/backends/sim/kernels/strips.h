// A float matmul of a few rows by a strip of 16 columns, whose sums stay in registers.
#pragma once

#include "kernel.h"

enum { STRIP = 16, VECTORS = STRIP / LANES, STRIP_ROWS = 12 / VECTORS };

// A strip of bfloat16 holds its two halves interleaved, so a shift and a mask widen it.
INLINE int interleaved(int column) { return column % 8 * 2 + column / 8; }

INLINE Floats widen(const void *strip, int vector) {
#if LANES == 16
    Ints twice = (Ints)_mm512_broadcast_i64x4(_mm256_loadu_si256(strip));
    return (Floats)(twice << (Ints){16, 16, 16, 16, 16, 16, 16, 16} & ~0xFFFF);
#else
    Ints pairs = *(const Ints *)strip;
    return vector ? (Floats)(pairs & ~0xFFFF) : (Floats)(pairs << 16);
#endif
}

// The operands of out = left @ right, where left is [rows, depth] and right [depth, STRIP].
typedef struct {
    const float *left;
    ptrdiff_t left_stride;
    const void *right;
    ptrdiff_t right_stride;  // In elements.
    bool right_is_bfloat16;
    int64_t depth;
    float *out;
    ptrdiff_t out_stride;
    // Whether to add to `out`, and not overwrite it.
    bool adds;
} Product;

INLINE void multiply_fixed(const int rows, const bool narrow, const Product *p) {
    Floats sums[STRIP_ROWS][VECTORS] = {0};
    if (p->adds)
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int i = 0; i < VECTORS; i++) sums[row][i] = ((Floats *)(p->out + row * p->out_stride))[i];
    const char *right = p->right;
    for (int64_t k = 0; k < p->depth; k++, right += p->right_stride * (narrow ? 2 : 4)) {
        Floats columns[VECTORS];
        UNROLL for (int i = 0; i < VECTORS; i++) columns[i] = narrow ? widen(right, i) : ((const Floats *)right)[i];
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int i = 0; i < VECTORS; i++) sums[row][i] += p->left[row * p->left_stride + k] * columns[i];
    }
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int i = 0; i < VECTORS; i++) ((Floats *)(p->out + row * p->out_stride))[i] = sums[row][i];
}

// Writes [rows, STRIP], for at most STRIP_ROWS rows. Each count gets a loop of its own.
static void multiply_strip(int rows, const Product *p) {
#define CASE(n) \
    case n: p->right_is_bfloat16 ? multiply_fixed(n, true, p) : multiply_fixed(n, false, p); break
    switch (rows) {
        CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6);
#if LANES == 16
        CASE(7); CASE(8); CASE(9); CASE(10); CASE(11); CASE(12);
#endif
    }
#undef CASE
}
