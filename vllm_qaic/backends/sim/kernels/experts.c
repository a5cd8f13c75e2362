// ExpertMatMul(rows, weights, chosen, width): each row times the weight of its own expert.
//
// The rows of one expert are brought together, so its weight is read once and no other is read.
// `weights` is float32 [experts, depth, width], or for each expert what linear.c takes.
#include "kernel.h"

enum { ROWS, WEIGHTS, CHOSEN, WIDTH };
enum { TASK_COLUMNS = 128 };

typedef struct {
    const float *x, *weight;
    int64_t rows, depth, width;
    float *out;
} Job;

static void multiply_columns(void *data, size_t task) {
    const Job *job = data;
    int64_t first = task * TASK_COLUMNS;
    int64_t count = MIN(TASK_COLUMNS, job->width - first);
    for (int64_t k = 0; k < job->depth; k++)
        for (int64_t row = 0; row < job->rows; row++) {
            const float x = job->x[row * job->depth + k];
            const float *weight = job->weight + k * job->width + first;
            float *restrict out = job->out + row * job->width + first;
            for (int64_t i = 0; i < count; i++) out[i] += x * weight[i];
        }
}

static void multiply(const Call *call, int64_t expert, float *x, int64_t rows, float *out) {
    const Tensor *in = call->in;
    const Tensor *weights = &in[WEIGHTS];
    int64_t depth = in[ROWS].width;
    int64_t width = *(int64_t *)in[WIDTH].data;
    int64_t offset = expert * (weights->rows / weights->dims[0]) * weights->width;
    if (weights->type == FLOAT_TENSOR) {
        memset(out, 0, rows * width * sizeof *out);
        Job job = {x, (float *)weights->data + offset, rows, depth, width, out};
        parallel(call, multiply_columns, &job, CEIL_DIV(width, TASK_COLUMNS));
    } else {
        Tensor states = {x, .width = depth, .rows = rows};
        Tensor packed = {(char *)weights->data + offset, .dims = {weights->dims[1]}};
        multiply_mxfp6(&(Call){{states, in[WIDTH], packed}, 3, .context = call->context}, &out);
    }
}

static void run(const Call *call) {
    const Tensor *in = call->in;
    const int64_t *chosen = in[CHOSEN].data;
    int64_t rows = in[ROWS].rows;
    int64_t depth = in[ROWS].width;
    int64_t width = *(int64_t *)in[WIDTH].data;
    float *out = output(call, 0, &in[ROWS], width);
    float *x = scratch(FOR_EXPERTS, rows * (depth + width) * sizeof *x);
    float *y = x + rows * depth;
    for (int64_t expert = 0; expert < in[WEIGHTS].dims[0]; expert++) {
        int64_t count = 0;
        for (int64_t row = 0; row < rows; row++)
            if (chosen[row] == expert)
                memcpy(x + count++ * depth, (float *)in[ROWS].data + row * depth, depth * sizeof *x);
        if (!count) continue;
        multiply(call, expert, x, count, y);
        for (int64_t row = 0, done = 0; done < count; row++)
            if (chosen[row] == expert) memcpy(out + row * width, y + done++ * width, width * sizeof *y);
    }
}

const Kernel EXPERTS = {"ExpertMatMul", run};
