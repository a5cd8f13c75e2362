"""Attention(query, key, value, keys, values, slots, positions, lasts, sinks[, cos, sin][, tables]).

Each token has its own slot and position. All keys and values are written first, in place, and then
each query reads its slot up to its entry in `lasts`. cos and sin, if given, apply RoPE.

`keys` is [slots, heads, strips, blocks, block size], and `values` the same with its last two axes
joined. Their type tells their format.
"""

from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.sim.kernels.attention.cache import FORMATS, block_size, write_position
from vllm_qaic.backends.sim.kernels.attention.strips import CHUNK, STRIP, Chunk
from vllm_qaic.backends.sim.kernels.calls import (
    Call,
    Tensor,
    allocate,
    attributes_of,
    input_count,
    input_of,
    output_of,
    require,
    require_within,
    text,
)
from vllm_qaic.backends.sim.kernels.compiling import by_element, kernel
from vllm_qaic.backends.sim.kernels.maths import ceil_div, exponential, fill
from vllm_qaic.backends.sim.kernels.threads import parallel
from vllm_qaic.backends.sim.kernels.vectors import (
    LANES,
    Pointer,
    address_of,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_part,
    local,
    maximum,
    store,
    store_part,
    to_floats,
    zeros,
)
from vllm_qaic.graph.microscaling import BLOCK

_prepare = by_element({dtype: own.prepare for dtype, own in FORMATS.items()})
_score = by_element({dtype: own.score for dtype, own in FORMATS.items()})
_mix = by_element({dtype: own.mix for dtype, own in FORMATS.items()})

_TOKENS_TO_WRITE = 16
# At most a vector's lanes.
_TASK_ROWS = 12
_ADDRESSES = CHUNK // STRIP + 1
# Below any real score. With -inf, a row that sees nothing of a chunk would get NaN.
_LOWEST = np.float32(-1e30)
_MASKED = np.float32(-np.inf)
_NO_LIMIT = 2**62


class Attributes(NamedTuple):
    """Each is 0 where it does not apply."""

    scale: float
    window: float
    cap: float
    # A window starts at a multiple of its length.
    chunked: float
    # `sinks` holds each head's slope.
    alibi: float
    # The caches are only read. Another node or the host has written them.
    shared: float
    # A position is kept at its remainder by this, which is whole strips.
    ring: float
    # The cache has one slot, in blocks of this many positions. `tables` has each token's blocks.
    page: float


class _Job(NamedTuple):
    """What the tasks of one node share."""

    wants: Attributes
    query: Tensor
    key: Tensor
    value: Tensor
    keys: Tensor
    values: Tensor
    slots: Pointer
    positions: Pointer
    lasts: Pointer
    sinks: Pointer
    # Both are `query` if there is no RoPE.
    cos: Pointer
    sin: Pointer
    tables: Tensor
    size: int
    value_size: int
    # How many query heads share a KV head.
    group: int
    # Each task's first row, and then the end. Row r is token r // group, in head r % group.
    starts: Pointer
    tiles: int
    out: Pointer
    scratch: Pointer
    scratch_step: int


@kernel
def _head_of(job: _Job, cache: Tensor, token: int, head: int) -> Pointer:
    slot = 0 if job.wants.page else job.slots[token]
    strips = cache.dims[2] * cache.dims[3] * (cache.dims[4] if cache.rank == 5 else 1)
    return cache.data + (slot * cache.dims[1] + head) * strips


@kernel
def _index_of(job: _Job, token: int, position: int) -> int:
    """Where the cache has a position of a token's sequence."""
    page = int(job.wants.page)
    if page:
        return job.tables.data[token * job.tables.width + position // page] * page + position % page
    return position % int(job.wants.ring) if job.wants.ring else position


@kernel
def _first_visible(job: _Job, token: int) -> int:
    window = int(job.wants.window)
    position = job.positions[token]
    if job.wants.chunked:
        return position // window * window
    return max(0, position - window + 1) if window else 0


@kernel
def _read_head(job: _Job, x: Pointer, token: int, scale: np.float32, out: Pointer) -> None:
    """A query's or a key's head, after RoPE, with zeros up to the end of its last block."""
    size = job.size
    half = job.size // 2
    fill(out + size, -size % BLOCK, np.float32(0))
    if address_of(job.cos) == address_of(job.query.data):
        for at in range(0, size, LANES):
            store_part(out + at, load_part(x + at, size - at) * scale, size - at)
        return
    cos = job.cos + token * size
    sin = job.sin + token * size
    for at in range(0, half, LANES):
        left = half - at
        later = at + half
        low = load_part(x + at, left) * scale
        high = load_part(x + later, left) * scale
        turned = low * load_part(cos + at, left) - high * load_part(sin + at, left)
        store_part(out + at, turned, left)
        turned = high * load_part(cos + later, left) + low * load_part(sin + later, left)
        store_part(out + later, turned, left)


@parallel
def _write_tokens(job: _Job, task: int, thread: int) -> None:
    row = job.scratch + thread * job.scratch_step
    value_blocks = ceil_div(job.value_size, BLOCK)
    first = task * _TOKENS_TO_WRITE
    for token in range(first, min(first + _TOKENS_TO_WRITE, job.query.rows)):
        index = _index_of(job, token, job.positions[token])
        for head in range(job.keys.dims[1]):
            key = job.key.data + token * job.key.width + head * job.size
            _read_head(job, key, token, np.float32(1), row)
            keys = _head_of(job, job.keys, token, head)
            write_position(keys, index, True, row, job.keys.dims[3])
            value = job.value.data + token * job.value.width + head * job.value_size
            for at in range(0, value_blocks * BLOCK, LANES):
                store(row + at, load_part(value + at, job.value_size - at))
            values = _head_of(job, job.values, token, head)
            write_position(values, index, False, row, value_blocks)


@kernel
def _weigh(
    wants: Attributes, scores: Pointer, count: int, seen: tuple[int, int], slope: np.float32
) -> tuple[np.float32, np.float32]:
    """Turn the scores in the range `seen` into weights of up to 1, and the others into 0.

    Gives the score whose weight is 1, and the sum of the weights.
    """
    start, stop = seen
    if wants.cap or wants.alibi:
        for at in range(0, count, LANES):
            own = load(scores + at)
            if wants.cap:
                own = wants.cap - (2 * wants.cap) / (exponential(own * (2 / wants.cap)) + 1.0)
            store(scores + at, own + to_floats(lane_numbers() + (at + 1 - stop)) * slope)
    fill(scores, min(start, count), _MASKED)
    fill(scores + max(stop, 0), count - max(stop, 0), _MASKED)
    peaks = zeros(np.float32) + _LOWEST
    for at in range(0, count, LANES):
        peaks = maximum(load(scores + at), peaks)
    peak = lane_max(peaks)
    sums = zeros(np.float32)
    for at in range(0, count, LANES):
        weights = exponential(load(scores + at) - peak)
        store(scores + at, weights)
        sums += weights
    return peak, lane_sum(sums)


@kernel
def _next_keys(job: _Job, task: int, position: int, stop: int) -> int:
    """The address of the keys at a position, or after `stop` of the next task's first keys."""
    task = min(task + (position >= stop), job.tiles * job.keys.dims[1] - 1)
    tile, head = divmod(task, job.keys.dims[1])
    token = job.starts[tile] // job.group
    index = _index_of(job, token, position if position < stop else _first_visible(job, token))
    keys = _head_of(job, job.keys, token, head)
    return address_of(keys + index // STRIP * job.keys.dims[3] * block_size(keys))


@parallel
def _attend(job: _Job, task: int, thread: int) -> None:
    tile, head = divmod(task, job.keys.dims[1])
    first = job.starts[tile]
    rows = job.starts[tile + 1] - job.starts[tile]
    first_token = first // job.group
    last_token = (first + rows - 1) // job.group
    key_blocks = job.keys.dims[3]
    value_blocks = ceil_div(job.value_size, BLOCK)
    size = key_blocks * BLOCK
    value_size = value_blocks * BLOCK
    scores = job.scratch + thread * job.scratch_step
    scratch = scores + _TASK_ROWS * CHUNK
    queries = scratch + (_TASK_ROWS + 1) * CHUNK
    mixed = queries + _TASK_ROWS * size
    outputs = mixed + _TASK_ROWS * value_size
    # A lane for each row.
    factors = local(np.float32, LANES)
    slopes = local(np.float32, LANES)
    peaks = local(np.float32, LANES)
    totals = local(np.float32, LANES)
    starts = local(np.int64, LANES)
    stops = local(np.int64, LANES)
    heads = local(np.int64, LANES)
    keys = local(np.int64, _ADDRESSES)
    values = local(np.int64, _ADDRESSES)

    fill(peaks, LANES, _LOWEST)
    fill(totals, LANES, np.float32(0))
    for row in range(rows):
        token, own = divmod(first + row, job.group)
        own += head * job.group
        heads[row] = token * job.keys.dims[1] * job.group + own
        starts[row] = _first_visible(job, token)
        stops[row] = job.lasts[token] + 1
        query = queries + row * size
        _read_head(job, job.query.data + heads[row] * job.size, token, job.wants.scale, query)
        factors[row] = _prepare(job.keys.data, query, size)
        slopes[row] = job.sinks[own] if job.wants.alibi else 0
        if not job.wants.alibi and job.sinks[own] > _LOWEST:
            peaks[row] = job.sinks[own]
            totals[row] = 1
    so_far = load(peaks)
    total = load(totals)
    fill(outputs, rows * value_size, np.float32(0))

    head_keys = _head_of(job, job.keys, first_token, head)
    head_values = _head_of(job, job.values, first_token, head)
    for base in range(starts[0] // STRIP * STRIP, stops[rows - 1], CHUNK):
        stop = min(CHUNK, stops[rows - 1] - base)
        strips = ceil_div(stop, STRIP)
        for strip in range(strips):
            at = _index_of(job, last_token, base + strip * STRIP) // STRIP * block_size(head_keys)
            keys[strip] = keys[strip + 1] = address_of(head_keys + at * key_blocks)
            values[strip] = values[strip + 1] = address_of(head_values + at * value_blocks)
        following = _next_keys(job, task, base + CHUNK, stops[rows - 1])
        seen = keys, values, strips, following, max(0, starts[0] - base), stop
        chunk = Chunk(*seen, key_blocks, value_blocks, queries, factors, scores, mixed, scratch)
        _score(head_keys, chunk, rows)
        for row in range(rows):
            own = starts[row] - base, stops[row] - base
            weighed = _weigh(job.wants, scores + row * CHUNK, strips * STRIP, own, slopes[row])
            peaks[row], totals[row] = weighed
        _mix(head_values, chunk, rows)

        # Bring this chunk's weights and the earlier ones to the same scale.
        peak = maximum(load(peaks), so_far)
        old = exponential(so_far - peak)
        new = exponential(load(peaks) - peak)
        so_far = peak
        total = total * old + load(totals) * new
        store(peaks, old)
        store(totals, new)
        for row in range(rows):
            for at in range(row * value_size, (row + 1) * value_size, LANES):
                store(
                    outputs + at, load(outputs + at) * peaks[row] + load(mixed + at) * totals[row]
                )

    store(totals, 1.0 / total)
    for row in range(rows):
        for at in range(0, job.value_size, LANES):
            result = load(outputs + row * value_size + at) * totals[row]
            store_part(job.out + heads[row] * job.value_size + at, result, job.value_size - at)


@kernel
def _cut_tiles(slots: Tensor, positions: Pointer, group: int, starts: Pointer) -> int:
    """Cut each sequence's rows into tasks, and count those."""
    tokens = slots.rows * slots.width
    count = start = 0
    for stop in range(1, tokens + 1):
        goes_on = stop < tokens and slots.data[stop] == slots.data[start]
        if not (goes_on and positions[stop] == positions[stop - 1] + 1):
            for row in range(start * group, stop * group, _TASK_ROWS):
                starts[count] = row
                count += 1
            start = stop
    starts[count] = tokens * group
    return count


@kernel
def _per_token(call: Call, index: int, query: Tensor, stop: int) -> Tensor:
    given = input_of(call, index, np.int64)
    require(call, given.rows * given.width == query.rows, text("a token has no slot or position"))
    require_within(call, given, 0, stop, text("a slot or a position is beyond the cache"))
    return given


@kernel
def attention(call: Call, element: type) -> None:
    """Run the operator for a cache whose elements are of this type."""
    wants = attributes_of(call, Attributes)
    query = input_of(call, 0, np.float32)
    key = input_of(call, 1, np.float32)
    value = input_of(call, 2, np.float32)
    keys = input_of(call, 3, element)
    values = input_of(call, 4, element)
    require(call, keys.rank == 5 and values.rank == 4, text("a cache has the wrong rank"))
    heads = keys.dims[1]
    length = keys.dims[2] * STRIP
    size = key.width // heads
    value_size = value.width // heads
    group = query.width // key.width
    key_blocks = ceil_div(size, BLOCK)
    value_blocks = ceil_div(value_size, BLOCK)
    fits = keys.dims[3] == key_blocks and values.width == value_blocks * block_size(values.data)
    require(call, fits and wants.ring <= length, text("a cache has the wrong shape"))

    inputs = input_count(call)
    slot_count = keys.dims[0]
    tables = input_of(call, inputs - 1 if wants.page else 5, np.int64)
    page = int(wants.page)
    if page:
        require(call, tables.rows == query.rows, text("a token has no block table"))
        require_within(call, tables, 0, length // page, text("a page is beyond the cache"))
        slot_count = _NO_LIMIT
        length = tables.width * page
    elif wants.ring:
        length = _NO_LIMIT
    slots = _per_token(call, 5, query, slot_count)
    lasts = _per_token(call, 7, query, length)
    # In cross-attention, a token's position is not one of the cache's.
    positions = _per_token(call, 6, query, _NO_LIMIT if wants.shared and not page else length)
    sinks = input_of(call, 8, np.float32)
    require(call, sinks.rows * sinks.width == heads * group, text("a head has no sink"))
    cos = sin = query
    if inputs > 10:
        cos = input_of(call, 9, np.float32)
        sin = input_of(call, 10, np.float32)
        fits = cos.rows == sin.rows == query.rows and cos.width == sin.width == size
        require(call, fits, text("RoPE's angles do not fit the queries"))
    out = output_of(call, 0, query, heads * group * value_size)

    starts = allocate(call, np.int64, query.rows * group + 1)
    tiles = _cut_tiles(slots, positions.data, group, starts)
    step = (2 * _TASK_ROWS + 1) * CHUNK + _TASK_ROWS * (key_blocks + 2 * value_blocks) * BLOCK
    scratch = allocate(call, np.float32, call.threads * step)
    indices = slots.data, positions.data, lasts.data
    given = wants, query, key, value, keys, values, *indices, sinks.data, cos.data, sin.data, tables
    job = _Job(*given, size, value_size, group, starts, tiles, out, scratch, step)
    if not wants.shared:
        _write_tokens(call, job, ceil_div(query.rows, _TOKENS_TO_WRITE))
    _attend(call, job, tiles * heads)
