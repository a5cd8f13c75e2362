// RmsNorm(states, weight), LayerNorm(states, weight, bias) and SwiGlu(gate, up), row by row.
#include "rows.h"

enum { TASK_ELEMENTS = 8192 };

typedef struct {
    const Call *call;
    float *out;
    int64_t task_rows;
    void (*do_row)(const Call *, int64_t offset, float *out);
} Job;

static void do_rows(void *data, size_t task) {
    const Job *job = data;
    const Tensor *first = &job->call->in[0];
    int64_t stop = MIN(first->rows, (int64_t)(task + 1) * job->task_rows);
    for (int64_t row = task * job->task_rows; row < stop; row++)
        job->do_row(job->call, row * first->width, job->out + row * first->width);
}

static void by_rows(const Call *call, void (*do_row)(const Call *, int64_t, float *)) {
    const Tensor *first = &call->in[0];
    Job job = {call, output(call, 0, first, first->width), CEIL_DIV(TASK_ELEMENTS, first->width), do_row};
    parallel(call, do_rows, &job, CEIL_DIV(first->rows, job.task_rows));
}

static void norm_row(const Call *call, int64_t offset, float *out) {
    const Tensor *in = call->in;
    rms_norm((float *)in[0].data + offset, in[1].data, call->attributes[0], in[0].width, out);
}

static void layer_norm_row(const Call *call, int64_t offset, float *out) {
    const float *states = (float *)call->in[0].data + offset;
    const float *bias = call->in[2].data;
    int64_t width = call->in[0].width;
    Floats sums = {0};
    for (int64_t at = 0; at < width; at += LANES) sums += load_part(states + at, width - at);
    float mean = lane_sum(sums) / width;
    float centred[width];
    for (int64_t at = 0; at < width; at++) centred[at] = states[at] - mean;
    rms_norm(centred, call->in[1].data, call->attributes[0], width, out);
    for (int64_t at = 0; at < width; at++) out[at] += bias[at];
}

static void swiglu_row(const Call *call, int64_t offset, float *out) {
    const Tensor *in = call->in;
    swiglu((float *)in[0].data + offset, (float *)in[1].data + offset, in[0].width, out);
}

static void norm(const Call *call) { by_rows(call, norm_row); }
static void layer_norm(const Call *call) { by_rows(call, layer_norm_row); }
static void gate(const Call *call) { by_rows(call, swiglu_row); }

const Kernel RMS_NORM = {"RmsNorm", norm, {"epsilon"}};
const Kernel LAYER_NORM = {"LayerNorm", layer_norm, {"epsilon"}};
const Kernel SWIGLU = {"SwiGlu", gate};
