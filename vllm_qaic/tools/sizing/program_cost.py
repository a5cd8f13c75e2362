"""Count the work in the runs of a model's programs, from its graph."""

import dataclasses

from transformers import PreTrainedConfig

from vllm_qaic.config.schema import Formats
from vllm_qaic.cost.graph_work import GraphWork, WorkCounter
from vllm_qaic.export.exporter import trace_without_weights
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.lengths import ContextLengths, SeveralLogits
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ChunkedSpec, EncoderSpec, ProgramSpec, Spec
from vllm_qaic.models.measure import measure
from vllm_qaic.program.build import apply_without_weights

_PLAIN = ProgramSpec(2, 1, ())


class ProgramCost:
    """The work of any shape of a model's programs. Making it traces the model, with no weights."""

    def __init__(self, config: PreTrainedConfig, like: Spec = _PLAIN) -> None:
        """For the programs that have the same kind and task as `like`."""
        self._model = measure(config, "generate" if like.task == "encode" else like.task)
        self._traced = trace_without_weights(config, like.task, isinstance(like, ChunkedSpec))
        self._counters: dict[Spec, WorkCounter] = {}
        self._counted: dict[tuple[Spec, Shape], GraphWork] = {}

    def work(self, shape: Shape, ctx_len: int, spec: Spec = _PLAIN) -> GraphWork:
        """One run of a program that has the passes of `spec`, and a context of `ctx_len`."""
        shape = shape._replace(context=shape.context or ctx_len)
        spec = _generalised(spec)
        if spec not in self._counters:
            graph = self._traced.clone()
            apply_without_weights(graph, spec, self._model)
            self._counters[spec] = WorkCounter(graph)
        if (spec, shape) not in self._counted:
            symbols = dataclasses.replace(spec, shapes=(shape,)).symbols(shape)
            # A run reads the same of the state, however much of it there is.
            symbols |= {names.CTX_LEN: shape.context, names.FULL_BATCH_SIZE: shape.batch_size}
            self._counted[spec, shape] = self._counters[spec].count(symbols)
        return self._counted[spec, shape]


def _generalised(spec: Spec) -> Spec:
    """A spec that takes any shape, and is equal for all programs whose graphs do the same work."""
    if isinstance(spec, EncoderSpec):
        return dataclasses.replace(spec, shapes=(), formats=Formats())
    pages = spec.find(Pages)
    return dataclasses.replace(spec, slots=1, shapes=(), formats=Formats()).with_passes(
        SeveralLogits(),
        ContextLengths(),
        dataclasses.replace(pages, blocks=2) if pages else None,
    )
