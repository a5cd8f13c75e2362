// Linear(states, widths, weights...): one input, rounded to int8 once, times MXFP6 weights.
//
// A weight is [panels, blocks] of Packed. A panel is 16 columns, and a block is 32 depths.
#include "bytes.h"

enum { PANEL = 2 * LANES, TILE_ROWS = 4, LINE = 64 };
// A task's activations stay in the second-level cache while its panels pass by.
enum { TASK_ROWS = 64, TASK_BLOCKS = 256, ROWS_TO_ROUND = 8 };

// 6.25 bits a weight, as on the card. Each part is four vectors: two depths, of two halves.
typedef struct {
    struct { Bytes nibbles[2], steps; } parts[4];
    uint8_t exponents[PANEL];
} Packed;

// The same block with a byte for each weight, for a panel that several rows read.
typedef struct {
    Bytes parts[4][4];
    Floats scales[2];
} Unpacked;

typedef struct {
    const Call *call;
    int64_t rows, blocks, task_panels, column_tasks;
    Activations *activations;
    int weights;
    float *const *outputs;
} Job;

static void round_rows(void *data, size_t task) {
    const Job *job = data;
    const Tensor *states = &job->call->in[0];
    int64_t stop = MIN(job->rows, (int64_t)(task + 1) * ROWS_TO_ROUND);
    for (int64_t row = task * ROWS_TO_ROUND; row < stop; row++)
        for (int64_t block = 0; block < job->blocks; block++) {
            const float *from = (float *)states->data + row * states->width + block * BLOCK;
            Activations *a = &job->activations[row * job->blocks + block];
            Floats values[4];
            Floats peaks = {0};
            UNROLL for (int i = 0; i < 4; i++) {
                values[i] = load_part(from + i * LANES, states->width - block * BLOCK - i * LANES);
                peaks = larger(peaks, magnitude(values[i]));
            }
            a->scale = MAX(lane_max(peaks), 1e-20f) / 127;
            Ints rounded[4];
            UNROLL for (int i = 0; i < 4; i++) rounded[i] = nearest(values[i] * (1 / a->scale));
            narrow(rounded, a->values);
            prepare_undo(a);
        }
}

INLINE void unpack_part(const Packed *block, int part, Bytes weights[4]) {
    Shorts steps = (Shorts)block->parts[part].steps;
    const Shorts fours[4] = {steps << 2, steps, steps >> 2, steps >> 4};
    UNROLL for (int i = 0; i < 4; i++) {
        Shorts nibbles = (Shorts)block->parts[part].nibbles[i / 2] >> (i % 2 * 4);
        weights[i] = look_up((Bytes)nibbles & 15) + ((Bytes)fours[i] & 12);
    }
}

// One row is bound by memory, so it reads the packed weights as they arrive.
static void multiply_row(const Packed *panel, const Activations *a, int64_t blocks, Floats out[2]) {
    Floats totals[2] = {0};
    for (const Packed *block = panel; block < panel + blocks; block++, a++) {
        UNROLL for (size_t at = 0; at < sizeof *block; at += LINE)
            __builtin_prefetch((const char *)(block + 6) + at);
        Ints sums[2] = {first_sum(a), first_sum(a)};
        UNROLL for (int part = 0; part < 4; part++) {
            Bytes w[4];
            unpack_part(block, part, w);
            UNROLL for (int half = 0; half < 2; half++)
                sums[half] = accumulate(sums[half], w[half], w[2 + half], a, part);
        }
        UNROLL for (int half = 0; half < 2; half++) {
            Floats scales = load_scales(block->exponents + half * LANES) * a->scale;
            totals[half] += to_floats(sums[half]) * scales;
        }
    }
    out[0] = totals[0];
    out[1] = totals[1];
}

static void unpack_panel(const Packed *panel, int64_t blocks, Unpacked *to) {
    for (int64_t block = 0; block < blocks; block++) {
        UNROLL for (int part = 0; part < 4; part++) unpack_part(panel + block, part, to[block].parts[part]);
        UNROLL for (int half = 0; half < 2; half++)
            to[block].scales[half] = load_scales(panel[block].exponents + half * LANES);
    }
}

// Meanwhile it fetches `lines` cache lines of the next panel for each block, from `ahead` on.
INLINE void multiply_tile(const int rows, const Unpacked *panel, const Activations *a, int64_t blocks,
                          const char *ahead, int lines, Floats out[][2]) {
    for (const Unpacked *block = panel; block < panel + blocks; block++, a++) {
        for (int line = 0; line < lines; line++, ahead += LINE) __builtin_prefetch(ahead, 0, 2);
        Ints sums[TILE_ROWS][2];
        UNROLL for (int row = 0; row < rows; row++) {
            sums[row][1] = first_sum(a + row * blocks);
            sums[row][0] = sums[row][1];
        }
        UNROLL for (int part = 0; part < 4; part++) {
            const Bytes *w = block->parts[part];
            UNROLL for (int row = 0; row < rows; row++)
                UNROLL for (int half = 0; half < 2; half++)
                    sums[row][half] = accumulate(sums[row][half], w[half], w[2 + half], a + row * blocks, part);
        }
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int half = 0; half < 2; half++)
                out[row][half] += to_floats(sums[row][half]) * (block->scales[half] * a[row * blocks].scale);
    }
}

static void multiply_panel(const Job *job, const Packed *panel, int64_t first_row, float *out,
                           int64_t width, int64_t columns) {
    int64_t rows = MIN(TASK_ROWS, job->rows - first_row);
    int64_t blocks = job->blocks;
    Unpacked *unpacked = rows > 1 ? scratch(FOR_TASK, blocks * sizeof *unpacked) : NULL;
    if (unpacked) unpack_panel(panel, blocks, unpacked);
    int lines = CEIL_DIV(CEIL_DIV(sizeof *panel, LINE), CEIL_DIV(rows, TILE_ROWS));
    const char *ahead = (const char *)(panel + blocks);
    for (int64_t row = 0; row < rows; row += TILE_ROWS, ahead += lines * blocks * LINE) {
        const Activations *a = job->activations + (first_row + row) * blocks;
        Floats tile[TILE_ROWS][2] = {0};
        int count = MIN(TILE_ROWS, rows - row);
        if (!unpacked) multiply_row(panel, a, blocks, tile[0]);
#define CASE(n) case n: multiply_tile(n, unpacked, a, blocks, ahead, lines, tile); break
        else switch (count) { CASE(1); CASE(2); CASE(3); CASE(4); }
        for (int i = 0; i < count; i++)
            UNROLL for (int half = 0; half < 2; half++)
                store_part(out + (first_row + row + i) * width + half * LANES, tile[i][half],
                           columns - half * LANES);
    }
}

// Panels are numbered across all the weights.
static void multiply_task(void *data, size_t task) {
    const Job *job = data;
    const int64_t *widths = job->call->in[1].data;
    int64_t first = task % job->column_tasks * job->task_panels;
    int64_t stop = first + job->task_panels;
    for (int index = 0; index < job->weights; index++) {
        const Tensor *weight = &job->call->in[2 + index];
        for (int64_t panel = MAX(first, 0); panel < MIN(stop, weight->dims[0]); panel++)
            multiply_panel(job, (const Packed *)weight->data + panel * job->blocks,
                           task / job->column_tasks * TASK_ROWS, job->outputs[index] + panel * PANEL,
                           widths[index], widths[index] - panel * PANEL);
        first -= weight->dims[0];
        stop -= weight->dims[0];
    }
}

void multiply_mxfp6(const Call *call, float *const outputs[]) {
    const Tensor *states = &call->in[0];
    Job job = {call, states->rows, CEIL_DIV(states->width, BLOCK), .weights = call->inputs - 2, outputs};
    int64_t panels = 0;
    for (int index = 0; index < job.weights; index++) panels += call->in[2 + index].dims[0];
    job.activations = scratch(FOR_JOB, job.rows * job.blocks * sizeof(Activations));
    parallel(call, round_rows, &job, CEIL_DIV(job.rows, ROWS_TO_ROUND));
    job.task_panels = MAX(1, MIN(TASK_BLOCKS / job.blocks, panels / 6));
    job.column_tasks = CEIL_DIV(panels, job.task_panels);
    parallel(call, multiply_task, &job, job.column_tasks * CEIL_DIV(job.rows, TASK_ROWS));
}

static void run(const Call *call) {
    float *outputs[MAX_INPUTS];
    for (size_t index = 0; index + 2 < call->inputs; index++)
        outputs[index] = output(call, index, &call->in[0], ((int64_t *)call->in[1].data)[index]);
    multiply_mxfp6(call, outputs);
}

const Kernel LINEAR = {"Linear", run};
