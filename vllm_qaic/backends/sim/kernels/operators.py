"""The operators that a simulator program may use. Each is compiled when it is first needed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vllm_qaic.backends.sim import names
from vllm_qaic.backends.sim.kernels import recurrent
from vllm_qaic.backends.sim.kernels.attention import operator as attention
from vllm_qaic.backends.sim.kernels.calls import compute
from vllm_qaic.backends.sim.kernels.compiling import entry_point
from vllm_qaic.backends.sim.kernels.linear import operator as linear
from vllm_qaic.backends.sim.kernels.low_rank import low_rank
from vllm_qaic.graph.names import CONVOLUTION, LOW_RANK, RECURRENCE, SELECTIVE_SCAN


class Operator(NamedTuple):
    """A kernel, the type of the weights or state that it is compiled for, and its attributes."""

    run: Callable
    element: type = np.float32
    # All are floats. One that a node lacks is 0.
    attributes: tuple[str, ...] = ()


OPERATORS = {
    **{
        name: Operator(linear.linear, element, linear.Attributes._fields)
        for element, name in names.LINEARS.items()
    },
    **{
        name: Operator(attention.attention, element, attention.Attributes._fields)
        for element, name in names.ATTENTIONS.items()
    },
    LOW_RANK: Operator(low_rank),
    CONVOLUTION: Operator(recurrent.convolution),
    RECURRENCE: Operator(recurrent.recurrence),
    SELECTIVE_SCAN: Operator(recurrent.selective_scan),
}


@functools.cache
def compiled(name: str) -> Any:  # noqa: ANN401
    """An operator's KernelComputeV2, as a C function."""
    operator = OPERATORS[name]
    return entry_point(compute, name, run=operator.run, ELEMENT=operator.element)
