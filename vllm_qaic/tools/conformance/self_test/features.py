"""Probes of the optional parts of a program: LoRA, subfunctions and the sampler."""

import dataclasses

import numpy as np

from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.signature import LORA_A, LORA_B, Indexing
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.tools.conformance.self_test.bench import (
    CHUNK,
    CONTEXT,
    PLAIN,
    SLOTS,
    Bench,
    Mismatch,
    Skipped,
    compare,
    plain_with,
    whole_context,
)
from vllm_qaic.tools.conformance.self_test.models import VOCAB
from vllm_qaic.tools.conformance.self_test.state import sliced_device

_CANDIDATES = 32
_TEMPERATURE = 1.5
_MIN_P = 0.05
_TOP_K = 24
_TOP_P = 0.8
# In fp16, a tie or a sum at the very edge of top-p can rightly change a draw.
_LEAST_AGREEMENT = 0.9


def lora(bench: Bench) -> str:
    """Check that uploaded LoRA matrices last from run to run, and that `lora_ids` selects them.

    Index 0 must give the base model, both alone, when no matrix is read, and beside an adapter.
    """
    program = plain_with(Adapters(max_loras=1, rank=8, kinds=("q_proj", "down_proj")))
    device = sliced_device(bench, program)
    random = np.random.default_rng(0)
    matrices = {
        name: (random.normal(size=state.shape[1:]) * 0.1).astype(np.float16).astype(state.dtype)
        for name, state in device.signature.states_with(Indexing.ADAPTER).items()
    }
    zeros = {name: np.zeros_like(matrix) for name, matrix in matrices.items()}
    device.run([Transfer(0, 0, zeros, upload=True), Transfer(1, 0, matrices, upload=True)])

    def merged(module: str, weight: np.ndarray) -> np.ndarray:
        down = LORA_A.name(module)
        up = LORA_B.name(module)
        if down not in matrices:
            return weight
        return weight + matrices[up][0].T.astype(np.float32) @ matrices[down][0]

    tokens = bench.text(CHUNK + 1)
    actual = []
    for start, stop in ((0, CHUNK), (CHUNK, CHUNK + 1)):
        rows = [
            Row(index, start, tokens[start:stop], True, extras={names.LORA_IDS: index})
            for index in (0, 1)
        ]
        actual.append(np.concatenate(device.run(pack_rows(rows, program.spec)[0])))
    expected = [bench.expected(tokens, change=change)[-2:] for change in (None, merged)]
    return compare(np.stack(actual, axis=1), np.stack(expected), bench.tolerance)


def subfunctions(bench: Bench) -> str:
    """Compare the logits of a program whose layers are calls of one function."""
    if not isinstance(bench.backend, CardBackend):
        raise Skipped("only a card's compiler takes subfunctions")
    return compare(*whole_context(bench, plain_with(Subfunctions())), bench.tolerance)


def sampler(bench: Bench) -> str:
    """Check that the program's sampler draws as the host does, given the same random numbers."""
    program = plain_with(
        DeviceSampler(VOCAB, _CANDIDATES),
        shapes=(*PLAIN.spec.shapes, Shape(SLOTS, 1, sampled=True)),
    )
    device = bench.device(program)
    random = np.random.default_rng(0)
    agreed = []
    settings = {
        names.TEMPERATURES: _TEMPERATURE,
        names.MIN_PS: _MIN_P,
        names.TOP_KS: _TOP_K,
        names.TOP_PS: _TOP_P,
    }
    for position in range(CONTEXT // 4):
        uniform = random.uniform(0.01, 0.99, (SLOTS, _CANDIDATES)).astype(np.float16)
        rows = [
            Row(slot, position, [token], True, extras=settings | {names.RANDOM_NUMBERS: numbers})
            for slot, (token, numbers) in enumerate(zip(bench.text(SLOTS), uniform, strict=True))
        ]
        # The same step twice: with its logits, and with them left on the device.
        for step in (rows, [dataclasses.replace(row, sampled=True) for row in rows]):
            device.submit(pack_rows(step, program.spec)[0])
            (result,) = device.collect(1)
            if step is rows:
                expected = np.array(list(map(_draw, result.logits, uniform)))
            agreed += list(result.tokens == expected)
    finding = f"{sum(agreed)} of {len(agreed)} draws are those of the host"
    if np.mean(agreed) < _LEAST_AGREEMENT:
        raise Mismatch(finding)
    return finding


def _draw(logits: np.ndarray, uniform: np.ndarray) -> int:
    """The Gumbel-max draw, with one random number for each rank."""
    ids = np.argsort(-logits, kind="stable")[:_TOP_K]
    weights = np.exp((logits[ids] - logits.max()) / _TEMPERATURE)
    weights = weights[weights >= _MIN_P]
    weights = weights[weights.cumsum() - weights <= _TOP_P * weights.sum()]
    return int(ids[np.argmax(weights / -np.log(uniform[: len(weights)].astype(np.float32)))])
