"""Search the graph of an engine's plan for overflows of fp16, whatever its back end."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from vllm_qaic.backends.feeds import graph_inputs, one_row_run
from vllm_qaic.cost.memory import DoesNotFitError
from vllm_qaic.features.pooling.batches import Text, group
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import shape_at, states_of
from vllm_qaic.graph.finalise import finalise
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.graph.precision import float32_outputs, read_float32_list
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec, Spec
from vllm_qaic.planner.plan import plan as make_plan
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.rules.experts import for_overflow_search
from vllm_qaic.program.build import Build
from vllm_qaic.tools.accuracy.overflow import Overflow, find_overflows
from vllm_qaic.tools.sizing.dry_run import card_device, plan_with_room


def _spec_for_card(plan: Plan) -> Spec:
    """The spec whose graph a card gets. The simulator's has kernels in place of some passes."""
    if plan.device.pads:
        return plan.spec
    given = (plan.settings, plan.main.model, card_device(plan.main.config.device.card))
    try:
        return make_plan(*given).spec
    except DoesNotFitError:
        return plan_with_room(*given).spec


def overflows_of(
    plan: Plan, build: Build, texts: Sequence[list[int]]
) -> tuple[list[Overflow], list[str]]:
    """The overflows that the plan's float32 list leaves, and a list that leaves none."""
    spec = _spec_for_card(plan)
    spec = for_overflow_search(spec) if isinstance(spec, ProgramSpec) else spec
    model = dataclasses.replace(build, spec=spec).graph()
    finalise(model, spec.specialisations(), bool(spec.find(Subfunctions)))
    covered = float32_outputs(model, plan.main.config.compiler)
    runs = [_inputs(model.graph, spec, tokens) for tokens in texts]
    overflows = [found for found in find_overflows(model, runs) if found.value not in covered]
    needed = (name for found in overflows for name in found.float32_values)
    given = plan.main.config.compiler.node_precision_info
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
    inputs = graph_inputs(run) | run.shape.length_inputs() | states | tag
    if spec.find(Pages):
        table = inputs[names.BLOCK_TABLE]
        table[:] = np.arange(1, 1 + table.size)
    return inputs
