// LowRank(states, base, down, up, lora_ids): base + states @ down[id].T @ up[id].
//
// Each token has its own LoRA index, and 0 adds nothing. Both matrices are [adapters, 1, rank, width].
#include "kernel.h"

enum { STATES, BASE, DOWN, UP, LORA_IDS };
enum { TILE_ROWS = 4 };

// Tokens that share an adapter, and so one pass over its matrices.
typedef struct { int64_t lora_id, count, tokens[TILE_ROWS]; } Tile;

typedef struct {
    const Tensor *in;
    Tile *tiles;
    float *out;
} Job;

// A tile that is not full repeats its first token, so these loops have one size.
static void shrink(const Job *job, const Tile *tile, int64_t rank, float inner[][TILE_ROWS]) {
    int64_t width = job->in[STATES].width;
    int64_t whole = width / LANES * LANES;
    const float *down = (float *)job->in[DOWN].data + tile->lora_id * rank * width;
    const float *x[TILE_ROWS];
    UNROLL for (int row = 0; row < TILE_ROWS; row++) x[row] = (float *)job->in[STATES].data + tile->tokens[row] * width;
    for (int64_t k = 0; k < rank; k += 2) {
        const float *a[2] = {down + k * width, down + MIN(k + 1, rank - 1) * width};
        Floats sums[2][TILE_ROWS] = {0};
        for (int64_t at = 0; at < whole; at += LANES)
            UNROLL for (int i = 0; i < 2; i++)
                UNROLL for (int row = 0; row < TILE_ROWS; row++)
                    sums[i][row] += *(Floats *)(a[i] + at) * *(Floats *)(x[row] + at);
        UNROLL for (int i = 0; i < 2; i++)
            UNROLL for (int row = 0; row < TILE_ROWS; row++) inner[k + i][row] = lane_sum(sums[i][row]);
        for (int64_t at = whole; at < width; at++)
            for (int i = 0; i < 2; i++)
                for (int row = 0; row < TILE_ROWS; row++) inner[k + i][row] += a[i][at] * x[row][at];
    }
}

INLINE void widen(const Job *job, const Tile *tile, int64_t rank, float inner[][TILE_ROWS], int64_t at,
                  const int64_t count) {
    int64_t width = job->in[BASE].width;
    const float *up = (float *)job->in[UP].data + tile->lora_id * rank * width + at;
    Floats sums[TILE_ROWS][2] = {0};
    for (int64_t k = 0; k < rank; k++, up += width) {
        __builtin_prefetch(up + 8 * LANES);
        UNROLL for (int half = 0; half < 2; half++) {
            Floats b = load_part(up + half * LANES, count - half * LANES);
            UNROLL for (int row = 0; row < TILE_ROWS; row++) sums[row][half] += b * inner[k][row];
        }
    }
    UNROLL for (int row = 0; row < TILE_ROWS; row++)
        UNROLL for (int half = 0; half < 2; half++) {
            int64_t offset = tile->tokens[row] * width + at + half * LANES;
            int64_t left = count - half * LANES;
            Floats base = load_part((float *)job->in[BASE].data + offset, left);
            store_part(job->out + offset, base + sums[row][half], left);
        }
}

static void do_tile(void *data, size_t task) {
    const Job *job = data;
    const Tile *tile = &job->tiles[task];
    int64_t width = job->in[BASE].width;
    int64_t rank = job->in[DOWN].dims[2];
    int64_t at = 0;
    if (!tile->lora_id) {
        for (const int64_t *token = tile->tokens; token < tile->tokens + tile->count; token++)
            memcpy(job->out + *token * width, (float *)job->in[BASE].data + *token * width, width * sizeof(float));
        return;
    }
    float inner[rank + 1][TILE_ROWS];
    shrink(job, tile, rank, inner);
    for (; at + 2 * LANES <= width; at += 2 * LANES) widen(job, tile, rank, inner, at, 2 * LANES);
    if (at < width) widen(job, tile, rank, inner, at, width - at);
}

static void run(const Call *call) {
    const Tensor *in = call->in;
    Job job = {in, scratch(FOR_JOB, in[BASE].rows * sizeof(Tile)), output(call, 0, &in[BASE], in[BASE].width)};
    Tile *filling[in[DOWN].dims[0]];
    memset(filling, 0, sizeof filling);
    size_t count = 0;
    for (int64_t token = 0; token < in[BASE].rows; token++) {
        int64_t lora_id = ((int64_t *)in[LORA_IDS].data)[token];
        Tile *tile = filling[lora_id];
        if (tile && tile->count < TILE_ROWS) {
            tile->tokens[tile->count++] = token;
        } else {
            filling[lora_id] = &job.tiles[count++];
            *filling[lora_id] = (Tile){lora_id, 1, {token, token, token, token}};
        }
    }
    parallel(call, do_tile, &job, count);
}

const Kernel LOW_RANK = {"LowRank", run};
