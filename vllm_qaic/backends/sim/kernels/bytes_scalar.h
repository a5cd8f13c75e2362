// The steps of bytes.h in plain C, for any processor. The other forms are tested against these.
#pragma once

INLINE Bytes look_up(Bytes nibbles) {
    static const uint8_t starts[] = {RUN_STARTS};
    for (int i = 0; i < 4 * LANES; i++) nibbles[i] = starts[nibbles[i]];
    return nibbles;
}

INLINE Floats load_scales(const uint8_t *exponents) {
    Ints bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = exponents[lane] << 23;
    return (Floats)bits;
}

INLINE void narrow(const Ints wide[BLOCK / LANES], int8_t *to) {
    for (int i = 0; i < BLOCK; i++) to[i] = wide[i / LANES][i % LANES];
}

INLINE Ints accumulate(Ints sum, Bytes first, Bytes second, const Activations *a, int part) {
    const int8_t *v = a->values + 8 * part;
    for (int i = 0; i < 4 * LANES; i++) sum[i / 4] += first[i] * v[i % 4] + second[i] * v[4 + i % 4];
    return sum;
}
