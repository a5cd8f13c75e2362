"""Search the graph of an engine's plan for overflows of fp16, whatever its back end."""

import argparse
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from vllm_qaic.backends.feeds import graph_inputs, length_inputs, one_row_run
from vllm_qaic.backends.protocol import EncoderSpec, ProgramSpec, Spec, specialisations
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.features.pooling.batches import Text, group
from vllm_qaic.features.pooling.plan import PoolingPlan
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import shape_at, states_of
from vllm_qaic.graph.passes.finalise import finalise
from vllm_qaic.graph.passes.precision import float32_outputs, read_float32_list
from vllm_qaic.planner.decoders import DecoderPlan
from vllm_qaic.program.build import program_graph
from vllm_qaic.store import default_store
from vllm_qaic.tools.accuracy.overflow import Overflow, find_overflows
from vllm_qaic.tools.sizing.dry_run import AMPLE_MEMORY, dry_run


def plan_for_card(
    args: argparse.Namespace, plan: DecoderPlan | PoolingPlan
) -> DecoderPlan | PoolingPlan:
    """The plan whose graph a card gets. The simulator's has kernels in place of some passes."""
    if plan.backend.name != "sim":
        return plan
    args = argparse.Namespace(**vars(args), card=plan.config.card)
    config = dry_run(args).vllm_config or dry_run(args, memory=AMPLE_MEMORY).vllm_config
    return config.qaic_plan


def overflows_of(
    checkpoint: Checkpoint, plan: DecoderPlan | PoolingPlan, texts: Sequence[list[int]], label: str
) -> tuple[list[Overflow], list[str]]:
    """The overflows that the plan's float32 list leaves, and a list that leaves none."""
    spec = plan.spec
    model = program_graph(checkpoint, spec, default_store(), label)
    finalise(model, specialisations(spec), spec.subfunctions)
    covered = float32_outputs(model, plan.config.compiler)
    runs = [_inputs(model.graph, spec, tokens) for tokens in texts]
    overflows = [found for found in find_overflows(model, runs) if found.value not in covered]
    needed = (name for found in overflows for name in found.float32_values)
    given = plan.config.compiler.node_precision_info
    return overflows, sorted({*(read_float32_list(given) if given else ()), *needed})


def _inputs(graph: ir.Graph, spec: Spec, tokens: list[int]) -> dict[str, np.ndarray]:
    """One run's inputs for a text. A decoder gets its first chunk, and an empty slot."""
    tag = {names.TAG: np.zeros(1, np.int32)}
    if isinstance(spec, EncoderSpec):
        return {**next(group([Text(tokens)], spec))[1], **tag}
    assert isinstance(spec, ProgramSpec)
    run = one_row_run(spec, 0, 0, tokens[: spec.chunk])
    symbols = spec.symbols(run.shape) | {names.FULL_BATCH_SIZE: run.shape.batch_size}
    states = {
        str(value.name): np.zeros(shape_at(value, symbols), value.dtype.numpy())
        for value in graph.inputs
        if value.dtype and value.name in states_of(graph)
    }
    inputs = graph_inputs(run) | length_inputs(run.shape) | states | tag
    if spec.pages:
        table = inputs[names.BLOCK_TABLE]
        table[:] = np.arange(1, 1 + table.size)
    return inputs
