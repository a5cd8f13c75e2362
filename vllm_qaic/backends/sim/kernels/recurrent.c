// CausalConv(state, slots, positions, x, weight),
// Recurrence(state, slots, positions, query, key, value, decay[, beta]) and
// SelectiveScan(state, slots, positions, query, key, value, step, rates).
//
// Each goes through the tokens in order, and updates each token's slot of the state in place.
// A draft's slot is given as -1 - slot. After a row's last draft, its state is put back.
#include <math.h>
#include <stdlib.h>

#include "kernel.h"

enum { STATE, SLOTS, POSITIONS, X, WEIGHT };
enum { QUERY = X, KEY, VALUE, DECAY, BETA };
enum { STEP = DECAY, RATES };
enum { TASK_CHANNELS = 256 };

typedef struct {
    const Call *call;
    float *out;
} Job;

static float *state_of(const Tensor *in, int64_t token, int64_t head) {
    const int64_t *dims = in[STATE].dims;
    const int64_t given = ((int64_t *)in[SLOTS].data)[token];
    const int64_t slot = given < 0 ? -1 - given : given;
    return (float *)in[STATE].data + (slot * dims[1] + head) * dims[2] * dims[3];
}

// One task's part of a state: so many lines of `count` floats, `stride` apart.
typedef struct {
    int64_t lines, count, stride;
    float *saved;
} Part;

// Call it before a token with `side` -1, and after it with 1.
static void around_drafts(const Tensor *in, int64_t token, int side, float *state, Part *part) {
    const int64_t *slots = in[SLOTS].data;
    const int64_t next = token + side;
    if (slots[token] >= 0 || (next >= 0 && next < in[SLOTS].dims[0] && slots[next] == slots[token])) return;
    size_t bytes = part->count * sizeof(float);
    if (side < 0) part->saved = malloc(part->lines * bytes);
    for (int64_t line = 0; line < part->lines; line++) {
        float *live = state + line * part->stride, *saved = part->saved + line * part->count;
        memcpy(side < 0 ? saved : live, side < 0 ? live : saved, bytes);
    }
    if (side > 0) free(part->saved);
}

static bool starts(const Tensor *in, int64_t token) { return !((int64_t *)in[POSITIONS].data)[token]; }

static void convolve_channels(void *data, size_t task) {
    const Job *job = data;
    const Tensor *in = job->call->in;
    int64_t width = in[X].width;
    int64_t held = in[STATE].dims[2];
    int64_t first = task * TASK_CHANNELS;
    size_t count = MIN(TASK_CHANNELS, width - first);
    size_t bytes = count * sizeof(float);
    Part part = {held, count, width, NULL};
    for (int64_t token = 0; token < in[X].rows; token++) {
        float *state = state_of(in, token, 0) + first;
        around_drafts(in, token, -1, state, &part);
        float *restrict out = job->out + token * width + first;
        const float *x = (float *)in[X].data + token * width + first;
        memset(out, 0, bytes);
        for (int64_t tap = 0; tap <= held; tap++) {
            if (tap < held && starts(in, token)) memset(state + tap * width, 0, bytes);
            const float *seen = tap < held ? state + tap * width : x;
            const float *weight = (float *)in[WEIGHT].data + tap * width + first;
            for (size_t i = 0; i < count; i++) out[i] += seen[i] * weight[i];
            if (tap) memcpy(state + (tap - 1) * width, seen, bytes);
        }
        around_drafts(in, token, 1, state, &part);
    }
}

static void recur_head(void *data, size_t head) {
    const Job *job = data;
    const Tensor *in = job->call->in;
    int64_t heads = in[STATE].dims[1];
    int64_t depth = in[KEY].width;
    int64_t width = in[VALUE].width;
    float written[width];
    float fade[depth];
    Part part = {depth, width, width, NULL};
    for (int64_t token = 0, row = head; row < in[VALUE].rows; token++, row += heads) {
        float *restrict state = state_of(in, token, head);
        around_drafts(in, token, -1, state, &part);
        float *restrict out = job->out + row * width;
        const float *query = (float *)in[QUERY].data + row * depth;
        const float *key = (float *)in[KEY].data + row * depth;
        // There is one decay for the head, or one for each element of its key.
        const float *decay = (float *)in[DECAY].data + row * in[DECAY].width;
        for (int64_t k = 0; k < in[DECAY].width; k++) fade[k] = expf(decay[k]);
        for (int64_t k = in[DECAY].width; k < depth; k++) fade[k] = fade[0];
        if (starts(in, token)) memset(state, 0, depth * width * sizeof *state);
        memcpy(written, (float *)in[VALUE].data + row * width, sizeof written);
        if (job->call->inputs > BETA) {
            for (int64_t k = 0; k < depth; k++)
                for (int64_t i = 0; i < width; i++) written[i] -= fade[k] * key[k] * state[k * width + i];
            for (int64_t i = 0; i < width; i++) written[i] *= ((float *)in[BETA].data)[row];
        }
        memset(out, 0, sizeof written);
        for (int64_t k = 0; k < depth; k++)
            for (int64_t i = 0; i < width; i++) {
                state[k * width + i] = fade[k] * state[k * width + i] + key[k] * written[i];
                out[i] += query[k] * state[k * width + i];
            }
        around_drafts(in, token, 1, state, &part);
    }
}

static void scan_channels(void *data, size_t task) {
    const Job *job = data;
    const Tensor *in = job->call->in;
    int64_t depth = in[KEY].width;
    int64_t width = in[VALUE].width;
    int64_t first = task * TASK_CHANNELS;
    int64_t stop = MIN(first + TASK_CHANNELS, width);
    Part part = {depth, stop - first, width, NULL};
    for (int64_t token = 0; token < in[VALUE].rows; token++) {
        float *state = state_of(in, token, 0);
        around_drafts(in, token, -1, state + first, &part);
        const float *query = (float *)in[QUERY].data + token * depth;
        const float *key = (float *)in[KEY].data + token * depth;
        bool fresh = starts(in, token);
        for (int64_t at = first; at < stop; at += LANES) {
            int64_t left = stop - at;
            Floats value = load_part((float *)in[VALUE].data + token * width + at, left);
            Floats step = load_part((float *)in[STEP].data + token * width + at, left);
            Floats out = {0};
            for (int64_t k = 0; k < depth; k++) {
                Floats rates = load_part((float *)in[RATES].data + k * width + at, left);
                Floats next = key[k] * value;
                if (!fresh) next += exponential(rates * step) * load_part(state + k * width + at, left);
                store_part(state + k * width + at, next, left);
                out += query[k] * next;
            }
            store_part(job->out + token * width + at, out, left);
        }
        around_drafts(in, token, 1, state + first, &part);
    }
}

static void convolve(const Call *call) {
    const Tensor *x = &call->in[X];
    parallel(call, convolve_channels, &(Job){call, output(call, 0, x, x->width)}, CEIL_DIV(x->width, TASK_CHANNELS));
}

static void recur(const Call *call) {
    const Tensor *value = &call->in[VALUE];
    parallel(call, recur_head, &(Job){call, output(call, 0, value, value->width)}, call->in[STATE].dims[1]);
}

static void scan(const Call *call) {
    const Tensor *value = &call->in[VALUE];
    parallel(call, scan_channels, &(Job){call, output(call, 0, value, value->width)}, CEIL_DIV(value->width, TASK_CHANNELS));
}

const Kernel CONVOLUTION = {"CausalConv", convolve};
const Kernel RECURRENCE = {"Recurrence", recur};
const Kernel SELECTIVE_SCAN = {"SelectiveScan", scan};
