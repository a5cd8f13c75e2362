// Runs the MXFP6 matmul with no onnxruntime, so that an emulator can. It reads four int64 (rows,
// depth, width, repeated channels), `widths`, the states and the packed weight.
#include <stdio.h>
#include <stdlib.h>

#include "linear.c"

float *output(const Call *call, int index, const Tensor *like, int64_t width) { abort(); }
void parallel(const Call *call, void (*task)(void *, size_t), void *job, size_t count) {
    for (size_t i = 0; i < count; i++) task(job, i);
}
void *scratch(Purpose purpose, size_t bytes) { return malloc(bytes); }

static void *take(size_t bytes) {
    void *data = malloc(bytes);
    if (fread(data, 1, bytes, stdin) != bytes) abort();
    return data;
}

int main(void) {
    fprintf(stderr, "%d", LANES);
    int64_t *sizes = take(4 * sizeof *sizes);
    int64_t rows = sizes[0], depth = sizes[1], width = sizes[2], repeated = sizes[3];
    int64_t panels = CEIL_DIV(width, PANEL);
    Call call = {.inputs = 3, .attributes = (float[MAX_ATTRIBUTES]){0}};
    call.in[1] = (Tensor){take((1 + repeated) * sizeof *sizes), .width = 1 + repeated};
    call.in[0] = (Tensor){take(rows * depth * sizeof(float)), .width = depth, .rows = rows};
    call.in[2] = (Tensor){take(panels * CEIL_DIV(repeated + depth, BLOCK) * sizeof(Packed)), .dims = {panels}};
    float *out = malloc(rows * width * sizeof *out);
    multiply_mxfp6(&call, &out);
    fwrite(out, sizeof *out, rows * width, stdout);
}
