"""A request's inputs to the sampler inside a program."""

from typing import Any

import numpy as np

from vllm_qaic.graph import names
from vllm_qaic.graph.inputs import NUCLEUS_DRAWS, RANDOM_INTEGER_LIMIT
from vllm_qaic.graph.ops.nucleus import SMALLEST_TOP_P
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.precision import SMALLEST_NORMAL_FP16
from vllm_qaic.runtime.sampling.state import SamplingState

# The card's fp16 would round a number outside this range to 0 or 1, and its noise to infinity.
_UNIFORM_RANGE = (SMALLEST_NORMAL_FP16, 1 - 2.0**-11)
_HOTTEST = 2.0**14


def suits_device(state: SamplingState, spec: DeviceSampler) -> bool:
    """Whether the device would draw as the host does."""
    within = 0 < state.top_k <= spec.max_top_k or spec.max_top_k == spec.vocab_size
    smallest = min(state.temperature, state.top_p, state.min_p or 1)
    fits_fp16 = smallest >= SMALLEST_NORMAL_FP16 and state.temperature <= _HOTTEST
    draws = state.greedy or ((within or _draws_from_all(state, spec)) and fits_fp16)
    grammar = spec.guided or not state.has_grammar
    return draws and grammar and not state.rules and state.logprob_count is None


def _draws_from_all(state: SamplingState, spec: DeviceSampler) -> bool:
    has_top_k = 0 < state.top_k < spec.vocab_size
    return spec.without_top_k and not has_top_k and state.top_p >= SMALLEST_TOP_P


def device_inputs(
    state: SamplingState,
    spec: DeviceSampler,
    unseeded: np.random.Generator,
    mask: np.ndarray | None,
) -> dict[str, Any]:
    """One row's sampler inputs, by name. The fill values of those left out are greedy."""
    inputs: dict[str, Any] = {}
    if mask is not None:
        bits = np.unpackbits(mask.view(np.uint8), count=spec.vocab_size, bitorder="little")
        inputs[names.TOKEN_BITMASKS] = bits
    if state.greedy:
        return inputs
    generator = unseeded
    if state.key is not None:
        generator = np.random.default_rng([state.key % 2**64, len(state.output_token_ids)])
    inputs |= {
        names.TEMPERATURES: state.temperature,
        names.MIN_PS: state.min_p,
        names.TOP_PS: state.top_p,
    }
    if _draws_from_all(state, spec):
        # The device is waiting, and `generator.integers` takes three times as long.
        integers = generator.bit_generator.random_raw(2 * NUCLEUS_DRAWS) % RANDOM_INTEGER_LIMIT
        return inputs | {names.TOP_KS: 0, names.RANDOM_INTEGERS: 1 + integers}
    return inputs | {
        names.TOP_KS: state.top_k if state.top_k > 0 else spec.max_top_k,
        names.RANDOM_NUMBERS: generator.uniform(*_UNIFORM_RANGE, spec.max_top_k),
    }
