"""The cost model's time for each shape of a program, to choose shapes before any trace."""

from dataclasses import dataclass, replace

from vllm_qaic.backends.protocol import ProgramSpec, Shape
from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.graph_work import GraphWork
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.cost.timing import Placement, fitted_constants, run_time
from vllm_qaic.graph.passes.experts import ExpertSpec
from vllm_qaic.models.size import ModelSize

# One layer of a Llama's graph has so many of each. The last two are in hidden widths a token.
_MATMULS = 9
_EXCHANGES = 4
_EXCHANGED = 6
_VECTOR_RESULTS = 27
# An expert has a gate, an up and a down projection.
_EXPERT_MATRICES = 3


def both_forms(size: ModelSize) -> ExpertSpec | None:
    """Gather for as long as that reads no more than all the experts. None if there are none."""
    return ExpertSpec(size.experts // size.chosen_experts) if size.chosen_experts else None


@dataclass(frozen=True)
class ShapeCost:
    """Estimates a run's time from the model's sizes, since a warm start traces no graph."""

    size: ModelSize
    placement: Placement
    experts: ExpertSpec | None = None

    @classmethod
    def of(cls, size: ModelSize, config: QaicConfig) -> "ShapeCost":
        """For the engine's chips and formats. So every back end gets a card's shapes."""
        chips = config.num_devices or 1
        product = PRODUCTS["ultra" if chips > 1 else "pro"]
        stages = min(chips, config.compiler.stages)
        placement = Placement(product, chips, stages, config.mxfp6, config.mxint8_kv)
        return cls(size, placement, both_forms(size))

    def seconds(self, shape: Shape, ctx_len: int) -> float:
        """The time of a run, less its reads of the KV cache, which are the same in any shape.

        A calibration does not count, or it would make each model compile again.
        """
        return sum(run_time(self.work(shape, ctx_len), self.placement, fitted_constants(), 0))

    def cheapest_first(self, spec: ProgramSpec) -> dict[Shape, float]:
        """The seconds of a program's shapes, in the order in which the runner tries them."""
        cost = replace(self, experts=spec.experts or self.experts)
        seconds = {shape: cost.seconds(shape, spec.ctx_len) for shape in spec.shapes}
        return dict(sorted(seconds.items(), key=lambda pair: (pair[1], pair[0].cost)))

    def work(self, shape: Shape, ctx_len: int) -> GraphWork:
        """About what `cost/graph_work.py` would count in the graph."""
        size = self.size
        rows = shape.sequences
        tokens = shape.batch_size * shape.seq_len
        context = shape.context or ctx_len
        head = size.vocab_size * size.hidden_size
        scores = tokens * size.layers * size.heads * context
        hidden = tokens * size.layers * size.hidden_size
        kv = rows * size.kv_per_token * context
        logits = rows * shape.num_logits
        work = GraphWork(
            matmul_weights=size.matmul_weights,
            kv=kv,
            other_state=2 * rows * size.state_per_slot,
            multiply_adds=tokens * (size.matmul_weights - head)
            + logits * head
            + 2 * scores * size.head_size,
            matmuls=_MATMULS * size.layers,
            # The values are masked, and the scores masked and normalised.
            vector_elements=kv // 2 + 2 * scores + _VECTOR_RESULTS * hidden,
            exchanges=_EXCHANGES * size.layers,
            exchanged_elements=_EXCHANGED * hidden,
            host_bytes=4 * logits * (1 if shape.sampled else size.vocab_size),
            kv_heads=size.kv_heads,
        )
        return self._with_experts(work, tokens)

    def _with_experts(self, work: GraphWork, tokens: int) -> GraphWork:
        """Correct work that counts the experts as dense layers."""
        if self.experts is None:
            return work
        size = self.size
        # The weights of one expert in every layer.
        one = size.expert_weights // size.experts
        gathers = self.experts.gathers(tokens)
        rows = tokens * (size.chosen_experts if gathers else size.experts)
        read = rows * one if gathers else size.expert_weights
        inner = rows * one // (_EXPERT_MATRICES * size.hidden_size)
        return work._replace(
            matmul_weights=work.matmul_weights - size.expert_weights + read,
            multiply_adds=work.multiply_adds - tokens * size.expert_weights + rows * one,
            exchanged_elements=work.exchanged_elements + inner,
        )
