"""Probes that compile the shapes of an engine's program, and run each of them."""

import numpy as np

from vllm_qaic.backends.feeds import idle_extras
from vllm_qaic.backends.protocol import Run
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Formats
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.errors import CompileError
from vllm_qaic.frontend.arguments import DEFAULT_MAX_NUM_SEQS
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.info import ModelInfo, ModelSize
from vllm_qaic.planner.shapes import DEFAULT_CHUNK, DEFAULT_CONTEXT, choose_shapes, decoder_spec
from vllm_qaic.tools.conformance.self_test.bench import (
    CHUNK,
    CONTEXT,
    SLOTS,
    Bench,
    Program,
    compare,
    feed,
    plain_with,
)

_DRAFTS = 3
# The shapes are those that Llama 3 8B gets.
_SIZE = ModelSize(32, 4096, 32, 8, 128, 128_256, 7_504_658_432, 0)
_COST = ShapeCost.of(ModelInfo.dense("llama", _SIZE), QaicConfig())
_MANY = (
    Shape(1, CHUNK, 1, CONTEXT - 1),
    *(Shape(1 + row, 1, 1, CONTEXT >> halved) for row in range(SLOTS) for halved in range(3)),
)


def default_shapes(bench: Bench) -> str:
    """Run each shape that an engine with default settings would compile."""
    sizes = DEFAULT_CONTEXT, DEFAULT_MAX_NUM_SEQS
    shapes = choose_shapes(QaicConfig(), _COST, "balanced", *sizes, DEFAULT_CHUNK)
    spec = decoder_spec(*sizes, shapes, Formats())
    return _run_each(bench, Program(spec))


def draft_shapes(bench: Bench) -> str:
    """Run each shape of a program that verifies speculative tokens."""
    shapes = choose_shapes(QaicConfig(), _COST, "balanced", CONTEXT, SLOTS, CHUNK, _DRAFTS)
    return _run_each(bench, plain_with(shapes=shapes))


def many_shapes(bench: Bench) -> str:
    """Try a program with more than 10 shapes.

    No default needs so many, so the compiler may refuse it. Only wrong logits are a failure.
    """
    program = plain_with(shapes=_MANY)
    bench.build()
    try:
        bench.build(program)
    except CompileError:
        return f"the compiler refuses {len(_MANY)}, so list no sizes that need more than 10"
    return _run_each(bench, program)


def _run_each(bench: Bench, program: Program) -> str:
    """Run every shape once, and compare its logits with transformers'.

    The first row ends at the last position of the shape's context. The others start at 0.
    """
    spec = program.spec
    device = bench.device(program)
    tokens = bench.text(spec.ctx_len)
    logits = bench.expected(tokens)
    feed(device, [(0, 0, tokens)])
    actual = []
    expected = []
    for shape in spec.shapes:
        positions = np.tile(np.arange(shape.seq_len), (shape.batch_size, 1))
        positions[0] += spec.context_len(shape) - shape.seq_len
        slots = np.arange(shape.batch_size)[:, None]
        run = Run(
            np.array(tokens)[positions], positions, slots, shape, True, idle_extras(spec, shape)
        )
        actual.append(device.run([run])[0].copy())
        expected.append(logits[positions[:, -shape.num_logits :].ravel()])
    finding = compare(np.concatenate(actual), np.concatenate(expected), bench.tolerance)
    return f"in {len(spec.shapes)} shapes, {finding}"
