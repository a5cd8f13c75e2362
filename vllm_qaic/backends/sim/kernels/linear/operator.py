"""Linear(states, widths, weights...): one input, prepared once, times each weight.

A weight is [panels, blocks, block size], and its type tells its format. `widths` has the width of
each. It may go on with channels, which are then repeated in front of the input.

Further inputs follow in the order of the attributes that ask for them.
"""

from typing import NamedTuple

import numpy as np
from numba import types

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
from vllm_qaic.backends.sim.kernels.grouping import group_rows
from vllm_qaic.backends.sim.kernels.linear import floats, four_bit, mxfp6
from vllm_qaic.backends.sim.kernels.linear.panels import PANEL, Product
from vllm_qaic.backends.sim.kernels.maths import ceil_div, exponential, fill, tile_row
from vllm_qaic.backends.sim.kernels.threads import parallel
from vllm_qaic.backends.sim.kernels.vectors import (
    LANES,
    Pointer,
    copy,
    lane_sum,
    load_part,
    local,
    prefetch,
    size_of,
    store_part,
    zeros,
)

_FORMATS = {types.uint8: mxfp6, types.int32: four_bit, types.uint16: floats, types.float32: floats}
_row_sizes = by_element({dtype: own.row_sizes for dtype, own in _FORMATS.items()})
_prepare = by_element({dtype: own.prepare for dtype, own in _FORMATS.items()})
_multiply = by_element({dtype: own.multiply for dtype, own in _FORMATS.items()})

_ROWS_TO_PREPARE = 8
# A task's rows stay in the second-level cache while its panels pass by.
_TASK_ROWS = 72
_RESULTS = _TASK_ROWS * PANEL
_TASK_BYTES = 2**15


class Attributes(NamedTuple):
    """Each flag is 0 or 1."""

    # An RMS norm comes first. Its weight is an input.
    norms: float
    epsilon: float
    # SwiGLU comes first. `states` is its gate, and what that multiplies is an input.
    gates: float
    # The one weight is a bank of experts. Each row's expert is an input.
    routes: float
    # An input is added to the one output. It has a row for each of the output's, or one for all.
    adds: float


class _Rows(NamedTuple):
    """The input, and where its prepared rows go. `order` says which row each of those is."""

    states: Tensor
    second: Pointer
    attributes: Attributes
    channels: Tensor
    order: Pointer
    weight: Tensor
    depth: int
    prepared: Pointer
    row_step: int
    scratch: Pointer


class _Task(NamedTuple):
    """Some prepared rows, times some columns of one matrix."""

    matrix: Pointer
    width: int
    out: Pointer
    row: int
    rows: int
    column: int
    stop: int


class _Job(NamedTuple):
    """What the tasks that multiply share. `added_step` is 0 for a bias."""

    rows: _Rows
    tasks: Pointer
    added: Pointer
    added_step: int
    scratch: Pointer
    scratch_step: int


@kernel
def _rms_norm(states: Pointer, weight: Pointer, epsilon: float, width: int, out: Pointer) -> None:
    squares = zeros(np.float32)
    for at in range(0, width, LANES):
        values = load_part(states + at, width - at)
        squares += values * values
    scale = np.float32(1) / np.sqrt(lane_sum(squares) / np.float32(width) + epsilon)
    for at in range(0, width, LANES):
        left = width - at
        store_part(
            out + at, load_part(states + at, left) * scale * load_part(weight + at, left), left
        )


@kernel
def _swiglu(gates: Pointer, ups: Pointer, width: int, out: Pointer) -> None:
    for at in range(0, width, LANES):
        left = width - at
        gate = load_part(gates + at, left)
        store_part(
            out + at, gate / (exponential(0.0 - gate) + 1.0) * load_part(ups + at, left), left
        )


@kernel
def _block_shape(weight: Tensor) -> tuple[int, int]:
    return weight.dims[weight.rank - 2], weight.width


@parallel
def _prepare_rows(job: _Rows, task: int, thread: int) -> None:
    width = job.states.width
    repeated = job.channels.width
    whole = job.scratch + thread * (job.depth + LANES)
    own = whole + repeated
    blocks, block_size = _block_shape(job.weight)
    fill(own + width, job.depth - repeated - width, np.float32(0))
    first = task * _ROWS_TO_PREPARE
    for row in range(first, min(first + _ROWS_TO_PREPARE, job.states.rows)):
        start = job.order[row] * width
        if job.attributes.norms:
            _rms_norm(job.states.data + start, job.second, job.attributes.epsilon, width, own)
        elif job.attributes.gates:
            _swiglu(job.states.data + start, job.second + start, width, own)
        else:
            copy(own, job.states.data + start, width)
        for at in range(repeated):
            whole[at] = own[job.channels.data[at]]
        _prepare(job.weight.data, whole, blocks, block_size, job.prepared + row * job.row_step)


@parallel
def _multiply_rows(job: _Job, index: int, thread: int) -> None:
    task = job.tasks[index]
    rows = job.rows
    blocks, block_size = _block_shape(rows.weight)
    results = local(np.float32, _RESULTS)
    scratch = job.scratch + thread * job.scratch_step
    prepared = rows.prepared + task.row * rows.row_step
    order = rows.order + task.row
    for column in range(task.column, task.stop, PANEL):
        left = task.width - column
        panel = task.matrix + column // PANEL * blocks * block_size
        product = Product(prepared, rows.row_step, panel, blocks, block_size, results, scratch)
        _multiply(panel, product, task.rows)
        for row in range(task.rows):
            result = tile_row(results + row * PANEL)
            out = task.out + order[row] * task.width + column
            # The rows are too far apart for the processor to fetch them ahead.
            prefetch(out + PANEL)
            prefetch(out + PANEL + LANES)
            if rows.attributes.adds:
                added = job.added + order[row] * job.added_step + column
                prefetch(added + PANEL)
                prefetch(added + PANEL + LANES)
                result += load_part(added, left, result)
            store_part(out, result, left)


@kernel
def _add_tasks(tasks: Pointer, count: int, whole: _Task, columns: int) -> int:
    """Cut a matmul into tasks of so many columns. Gives the new count of tasks."""
    stop = whole.row + whole.rows
    for row in range(whole.row, stop, _TASK_ROWS):
        rows = min(_TASK_ROWS, stop - row)
        for column in range(0, whole.width, columns):
            end = min(column + columns, whole.width)
            tasks[count] = _Task(whole.matrix, whole.width, whole.out, row, rows, column, end)
            count += 1
    return count


@kernel
def linear(call: Call, element: type) -> None:
    """Run the operator for weights whose elements are of this type."""
    wants = attributes_of(call, Attributes)
    states = input_of(call, 0, np.float32)
    widths = input_of(call, 1, np.int64)
    weight = input_of(call, 2, element)
    last = input_count(call) - 1
    weights = last - 1 - int(wants.norms + wants.gates + wants.routes + wants.adds)
    require(call, weights <= widths.width and weight.rank >= 3, text("a weight has no width"))
    second = added = states
    if wants.norms or wants.gates:
        second = input_of(call, 2 + weights, np.float32)
        needed = states.width * (1 if wants.norms else states.rows)
        require(call, second.rows * second.width == needed, text("two inputs differ in size"))
    if wants.adds:
        added = input_of(call, last, np.float32)
        is_alike = added.width == widths.data[0] and added.rows in (1, states.rows)
        require(call, is_alike, text("the output and its addend differ in size"))
    channels = Tensor(widths.data + weights, widths.dims, 1, widths.width - weights, 1)
    require_within(call, channels, 0, states.width, text("a repeated channel is absent"))

    matrices = weight.dims[0] if wants.routes else 1
    if wants.routes:
        chosen = input_of(call, last - int(wants.adds), np.int64)
        require(call, chosen.rows * chosen.width == states.rows, text("a row has no expert"))
        order, starts = group_rows(call, chosen, matrices)
    else:
        order = allocate(call, np.int64, states.rows)
        starts = allocate(call, np.int64, 2)
        starts[0] = 0
        starts[1] = states.rows
        for row in range(states.rows):
            order[row] = row

    blocks, block_size = _block_shape(weight)
    depth, row_step = _row_sizes(weight.data, blocks, block_size)
    require(call, channels.width + states.width <= depth, text("a weight is too shallow"))
    # Rows that are a power of two apart would crowd into the same sets of the processor's caches.
    row_step = (ceil_div(row_step, LANES) | 1) * LANES
    prepared = allocate(call, np.int32, states.rows * row_step)
    scratch = allocate(call, np.float32, call.threads * (depth + LANES))
    rows = _Rows(
        states, second.data, wants, channels, order, weight, depth, prepared, row_step, scratch
    )
    _prepare_rows(call, rows, ceil_div(states.rows, _ROWS_TO_PREPARE))

    panel_bytes = blocks * block_size * size_of(element)
    columns = max(1, _TASK_BYTES // panel_bytes) * PANEL
    most = 0
    for index in range(weights):
        most += ceil_div(widths.data[index], columns) * (states.rows // _TASK_ROWS + matrices)
    tasks = allocate(call, _Task(weight.data, most, states.data, most, most, most, most), most)
    count = 0
    for index in range(weights):
        own = input_of(call, 2 + index, element)
        width = widths.data[index]
        size = ceil_div(width, PANEL) * blocks * block_size
        require(call, own.rows * own.width == matrices * size, text("a weight has the wrong size"))
        out = output_of(call, index, states, width)
        for matrix in range(matrices):
            first = starts[matrix]
            stop = starts[matrix + 1]
            whole = _Task(own.data + matrix * size, width, out, first, stop - first, first, width)
            count = _add_tasks(tasks, count, whole, columns)
    unpacked = allocate(call, np.int32, call.threads * panel_bytes // 2)
    added_step = added.width if added.rows > 1 else 0
    _multiply_rows(
        call, _Job(rows, tasks, added.data, added_step, unpacked, panel_bytes // 2), count
    )
