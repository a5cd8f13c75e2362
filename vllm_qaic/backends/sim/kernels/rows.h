// The steps on one row that are operators of their own, and also parts of Linear.
#pragma once

#include <math.h>

#include "kernel.h"

INLINE void rms_norm(const float *states, const float *weight, float epsilon, int64_t width, float *out) {
    Floats squares = {0};
    for (int64_t at = 0; at < width; at += LANES) {
        Floats x = load_part(states + at, width - at);
        squares += x * x;
    }
    float scale = 1 / sqrtf(lane_sum(squares) / width + epsilon);
    for (int64_t at = 0; at < width; at++) out[at] = states[at] * scale * weight[at];
}

INLINE void swiglu(const float *gates, const float *ups, int64_t width, float *out) {
    for (int64_t at = 0, left = width; left > 0; at += LANES, left -= LANES) {
        Floats gate = load_part(gates + at, left);
        store_part(out + at, gate / (1 + exponential(-gate)) * load_part(ups + at, left), left);
    }
}
