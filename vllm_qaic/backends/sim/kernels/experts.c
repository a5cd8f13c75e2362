// ExpertMatMul(rows, weights, chosen, width): each row times the weight of its own expert.
//
// The rows of one expert are brought together, so its weight is read once and no other is read.
// `weights` is float32 [experts, depth, width], or for each expert what linear.c takes.
// With two more inputs, `scales` and `zeros`, it is 4-bit codes [experts, width, depth / 2].

// The smallest block of codes is 8 bytes.
#define LANES 8
#include "kernel.h"

enum { ROWS, WEIGHTS, CHOSEN, WIDTH, SCALES, ZEROS };
enum { TASK_COLUMNS = 128, TILE_ROWS = 4 };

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

typedef struct {
    // Each row has its even depths and then its odd ones, as the halves of the bytes do.
    const float *x;
    const uint8_t *codes, *zeros;
    const float *scales;
    int64_t rows, pairs, blocks, width;
    float *out;
} FourBitJob;

INLINE void multiply_codes(const int rows, const FourBitJob *job, int64_t first_row, int64_t column) {
    const float *x = job->x + first_row * 2 * job->pairs;
    const uint8_t *codes = job->codes + column * job->pairs;
    int64_t block_pairs = job->pairs / job->blocks;
    Floats sums[TILE_ROWS][2] = {0};
    for (int64_t block = column * job->blocks, at = 0; at < job->pairs; block++) {
        float scale = job->scales[block];
        float offset = -scale * (job->zeros[block / 2] >> block % 2 * 4 & 15);
        for (int64_t stop = at + block_pairs; at < stop; at += LANES) {
            const uint8_t *c = codes + at;
            Ints bytes = {c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7]};
            Floats even = to_floats(bytes & 15) * scale + offset;
            Floats odd = to_floats(bytes >> 4) * scale + offset;
            UNROLL for (int row = 0; row < rows; row++) {
                sums[row][0] += even * *(const Floats *)(x + 2 * row * job->pairs + at);
                sums[row][1] += odd * *(const Floats *)(x + (2 * row + 1) * job->pairs + at);
            }
        }
    }
    UNROLL for (int row = 0; row < rows; row++)
        job->out[(first_row + row) * job->width + column] = lane_sum(sums[row][0] + sums[row][1]);
}

static void multiply_four_bit_columns(void *data, size_t task) {
    const FourBitJob *job = data;
    int64_t first = task * TASK_COLUMNS;
    for (int64_t row = 0; row < job->rows; row += TILE_ROWS)
        for (int64_t column = first; column < MIN(first + TASK_COLUMNS, job->width); column++)
#define CASE(n) case n: multiply_codes(n, job, row, column); break
            switch (MIN(TILE_ROWS, job->rows - row)) { CASE(1); CASE(2); CASE(3); CASE(4); }
}

static void multiply_four_bit(const Call *call, int64_t expert, const float *x, int64_t rows, float *out) {
    const Tensor *in = call->in;
    int64_t pairs = in[WEIGHTS].width;
    int64_t blocks = in[SCALES].width;
    int64_t width = in[WEIGHTS].dims[1];
    float *split = scratch(FOR_JOB, rows * 2 * pairs * sizeof *split);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t at = 0; at < pairs; at++) {
            split[2 * row * pairs + at] = x[2 * (row * pairs + at)];
            split[(2 * row + 1) * pairs + at] = x[2 * (row * pairs + at) + 1];
        }
    FourBitJob job = {
        split,
        (uint8_t *)in[WEIGHTS].data + expert * width * pairs,
        (uint8_t *)in[ZEROS].data + expert * width * blocks / 2,
        (float *)in[SCALES].data + expert * width * blocks,
        rows, pairs, blocks, width, out,
    };
    parallel(call, multiply_four_bit_columns, &job, CEIL_DIV(width, TASK_COLUMNS));
}

static void multiply(const Call *call, int64_t expert, float *x, int64_t rows, float *out) {
    const Tensor *in = call->in;
    const Tensor *weights = &in[WEIGHTS];
    int64_t depth = in[ROWS].width;
    int64_t width = *(int64_t *)in[WIDTH].data;
    int64_t offset = expert * (weights->rows / weights->dims[0]) * weights->width;
    if (call->inputs > SCALES) {
        multiply_four_bit(call, expert, x, rows, out);
    } else if (weights->type == FLOAT_TENSOR) {
        memset(out, 0, rows * width * sizeof *out);
        Job job = {x, (float *)weights->data + offset, rows, depth, width, out};
        parallel(call, multiply_columns, &job, CEIL_DIV(width, TASK_COLUMNS));
    } else {
        Tensor states = {x, .width = depth, .rows = rows};
        Tensor packed = {(char *)weights->data + offset, .dims = {weights->dims[1]}};
        multiply_mxfp6(&(Call){{states, in[WIDTH], packed}, 3, call->attributes, call->context}, &out);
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
