// A float matmul of a few rows by a strip of 16 columns, whose sums stay in registers.
#pragma once

#include "kernel.h"

enum { STRIP = 2 * LANES, STRIP_ROWS = 6 };

// A strip of bfloat16 holds its two halves interleaved, so a shift and a mask widen it.
INLINE int interleaved(int column) { return column % LANES * 2 + column / LANES; }

typedef struct {
    const float *left;
    ptrdiff_t left_stride;
    const void *right;
    ptrdiff_t right_stride;  // In elements.
    bool right_is_bfloat16;
    int64_t depth;
    float *out;
    ptrdiff_t out_stride;
} Product;

INLINE void multiply_fixed(const int rows, const bool narrow, const Product *p) {
    Floats sums[STRIP_ROWS][2] = {0};
    const char *right = p->right;
    for (int64_t k = 0; k < p->depth; k++, right += p->right_stride * (narrow ? 2 : 4)) {
        Ints first = *(const Ints *)right;
        Floats low = (Floats)(narrow ? first << 16 : first);
        Floats high = narrow ? (Floats)(first & ~0xFFFF) : ((const Floats *)right)[1];
        UNROLL for (int row = 0; row < rows; row++) {
            Floats left = splat(p->left[row * p->left_stride + k]);
            sums[row][0] += left * low;
            sums[row][1] += left * high;
        }
    }
    UNROLL for (int row = 0; row < rows; row++) {
        Floats *out = (Floats *)(p->out + row * p->out_stride);
        out[0] = sums[row][0];
        out[1] = sums[row][1];
    }
}

// Writes [rows, STRIP], for at most STRIP_ROWS rows. Each count gets a loop of its own.
static void multiply_strip(int rows, const Product *p) {
#define CASE(n) \
    case n: p->right_is_bfloat16 ? multiply_fixed(n, true, p) : multiply_fixed(n, false, p); break
    switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
#undef CASE
}
