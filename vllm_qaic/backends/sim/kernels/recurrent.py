"""The recurrent layers of hybrid models:

    CausalConv(state, slots, positions, x, weight)
    Recurrence(state, slots, positions, query, key, value, decay[, beta])
    SelectiveScan(state, slots, positions, query, key, value, step, rates)

Each goes through the tokens in order, and updates each token's slot of the state in place. A
draft's slot is given as -1 - slot. After a row's last draft, its state is put back.

The state is [slots, heads, lines, width]. Its columns do not affect one another, so a task takes a
stripe of one head's.
"""

from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.sim.kernels.calls import (
    Call,
    Tensor,
    allocate,
    input_count,
    input_of,
    output_of,
    require,
    require_within,
    text,
)
from vllm_qaic.backends.sim.kernels.compiling import kernel
from vllm_qaic.backends.sim.kernels.maths import ceil_div, exponential, fill
from vllm_qaic.backends.sim.kernels.threads import parallel
from vllm_qaic.backends.sim.kernels.vectors import (
    HAS_WIDE_REGISTERS,
    LANES,
    Pointer,
    copy,
    load_part,
    store,
    store_part,
    zeros,
)

_COLUMNS = 4 if HAS_WIDE_REGISTERS else 2
_STRIPE = _COLUMNS * LANES


class _State(NamedTuple):
    """The state, the tokens that update it, and the output."""

    data: Pointer
    heads: int
    lines: int
    width: int
    tokens: int
    slots: Pointer
    positions: Pointer
    out: Pointer
    # For each thread: a stripe of the state, and then a number for each line.
    scratch: Pointer
    scratch_step: int


@kernel
def _open(call: Call, like: Tensor) -> tuple[_State, int]:
    """The state of a node whose output has the shape of `like`, and its count of tasks."""
    state = input_of(call, 0, np.float32)
    slots = input_of(call, 1, np.int64)
    positions = input_of(call, 2, np.int64)
    require(call, state.rank == 4, text("a state has the wrong rank"))
    count = state.dims[0]
    heads = state.dims[1]
    lines = state.dims[2]
    tokens = slots.width
    fits = like.rows == tokens * heads and like.width == state.width and positions.width == tokens
    require(call, fits, text("a state has the wrong shape"))
    require_within(call, slots, -count, count, text("a slot is beyond the state"))
    step = lines * _STRIPE + ceil_div(lines, LANES) * LANES
    scratch = allocate(call, np.float32, call.threads * step)
    out = output_of(call, 0, like, like.width)
    indices = tokens, slots.data, positions.data
    opened = _State(state.data, heads, lines, state.width, *indices, out, scratch, step)
    return opened, heads * ceil_div(state.width, _STRIPE)


@kernel
def _stripe_of(state: _State, task: int) -> tuple[int, int, int]:
    """A task's head, its first column, and its count of columns."""
    head, stripe = divmod(task, ceil_div(state.width, _STRIPE))
    return head, stripe * _STRIPE, min(_STRIPE, state.width - stripe * _STRIPE)


@kernel
def _begin(state: _State, stripe: tuple[int, int, int], token: int, thread: int) -> Pointer:
    """The stripe that a token updates. It is saved before a first draft, and cleared at a start."""
    head, column, count = stripe
    slot = state.slots[token]
    own = (
        state.data
        + (max(slot, -1 - slot) * state.heads + head) * state.lines * state.width
        + column
    )
    if slot < 0 and (token == 0 or state.slots[token - 1] != slot):
        saved = state.scratch + thread * state.scratch_step
        for line in range(state.lines):
            copy(saved + line * _STRIPE, own + line * state.width, count)
    if state.positions[token] == 0:
        for line in range(state.lines):
            fill(own + line * state.width, count, np.float32(0))
    return own


@kernel
def _end(state: _State, own: Pointer, count: int, token: int, thread: int) -> None:
    """Put the stripe back after a last draft."""
    slot = state.slots[token]
    if slot < 0 and (token + 1 == state.tokens or state.slots[token + 1] != slot):
        saved = state.scratch + thread * state.scratch_step
        for line in range(state.lines):
            copy(own + line * state.width, saved + line * _STRIPE, count)


@parallel
def _convolve(job: tuple[_State, Pointer, Pointer], task: int, thread: int) -> None:
    state, x, weight = job
    stripe = _stripe_of(state, task)
    _, column, count = stripe
    for token in range(state.tokens):
        own = _begin(state, stripe, token, thread)
        start = token * state.width + column
        sums = zeros(np.float32, 1, _COLUMNS)
        for tap in range(state.lines + 1):
            seen = load_part(
                own + tap * state.width if tap < state.lines else x + start, count, sums
            )
            sums += seen * load_part(weight + tap * state.width + column, count, sums)
            if tap:
                store_part(own + (tap - 1) * state.width, seen, count)
        store_part(state.out + start, sums, count)
        _end(state, own, count, token, thread)


@kernel
def convolution(call: Call, element: type) -> None:
    """Run CausalConv."""
    x = input_of(call, 3, element)
    weight = input_of(call, 4, element)
    state, tasks = _open(call, x)
    fits = weight.rows == state.lines + 1 and weight.width == state.width
    require(call, fits, text("a weight does not fit its state"))
    _convolve(call, (state, x.data, weight.data), tasks)


class _Recurrence(NamedTuple):
    """A Recurrence node's inputs."""

    state: _State
    query: Pointer
    key: Pointer
    value: Pointer
    # One decay for the head, or one for each element of its key.
    decay: Tensor
    beta: Pointer
    has_beta: bool


@parallel
def _recur(job: _Recurrence, task: int, thread: int) -> None:
    state = job.state
    decay = job.decay
    stripe = _stripe_of(state, task)
    head, column, count = stripe
    fades = state.scratch + thread * state.scratch_step + state.lines * _STRIPE
    each = int(decay.width > 1)
    zero = zeros(np.float32, 1, _COLUMNS)
    for token in range(state.tokens):
        own = _begin(state, stripe, token, thread)
        row = token * state.heads + head
        query = job.query + row * state.lines
        key = job.key + row * state.lines
        for at in range(0, decay.width, LANES):
            given = load_part(decay.data + row * decay.width + at, decay.width - at)
            store(fades + at, exponential(given))
        written = load_part(job.value + row * state.width + column, count, zero)
        if job.has_beta:
            for k in range(state.lines):
                written -= load_part(own + k * state.width, count, zero) * (
                    fades[k * each] * key[k]
                )
            written *= job.beta[row]
        sums = zero
        for k in range(state.lines):
            line = (
                load_part(own + k * state.width, count, zero) * fades[k * each] + written * key[k]
            )
            store_part(own + k * state.width, line, count)
            sums += line * query[k]
        store_part(state.out + row * state.width + column, sums, count)
        _end(state, own, count, token, thread)


@kernel
def recurrence(call: Call, element: type) -> None:
    """Run Recurrence."""
    query = input_of(call, 3, element)
    key = input_of(call, 4, element)
    value = input_of(call, 5, element)
    decay = input_of(call, 6, element)
    has_beta = input_count(call) > 7
    beta = input_of(call, 7, element) if has_beta else decay
    state, tasks = _open(call, value)
    fits = query.width == key.width == state.lines and decay.width in (1, state.lines)
    fits &= query.rows == key.rows == decay.rows == beta.rows == value.rows
    require(call, fits, text("an input does not fit its state"))
    _recur(
        call,
        _Recurrence(state, query.data, key.data, value.data, decay, beta.data, has_beta),
        tasks,
    )


@parallel
def _scan(job: tuple, task: int, thread: int) -> None:
    state, query, key, values, steps, rates = job
    stripe = _stripe_of(state, task)
    _, column, count = stripe
    for token in range(state.tokens):
        own = _begin(state, stripe, token, thread)
        start = token * state.width + column
        sums = zeros(np.float32, 1, _COLUMNS)
        value = load_part(values + start, count, sums)
        step = load_part(steps + start, count, sums)
        for k in range(state.lines):
            fade = exponential(load_part(rates + k * state.width + column, count, sums) * step)
            line = load_part(own + k * state.width, count, sums) * fade
            line += value * key[token * state.lines + k]
            store_part(own + k * state.width, line, count)
            sums += line * query[token * state.lines + k]
        store_part(state.out + start, sums, count)
        _end(state, own, count, token, thread)


@kernel
def selective_scan(call: Call, element: type) -> None:
    """Run SelectiveScan."""
    query = input_of(call, 3, element)
    key = input_of(call, 4, element)
    value = input_of(call, 5, element)
    step = input_of(call, 6, element)
    rates = input_of(call, 7, element)
    state, tasks = _open(call, value)
    fits = query.width == key.width == rates.rows == state.lines
    fits &= step.width == rates.width == state.width
    fits &= query.rows == key.rows == step.rows == state.tokens
    require(call, fits, text("an input does not fit its state"))
    _scan(call, (state, query.data, key.data, value.data, step.data, rates.data), tasks)
