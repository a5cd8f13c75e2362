"""A quick formula for the work of a run. A test holds it to `graph_work.py`, which counts a graph.

The planner chooses shapes by it, since a warm start traces nothing. The metrics use it too.
"""

from dataclasses import dataclass, replace

from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.expert_formula import with_experts, with_head_groups
from vllm_qaic.cost.graph_work import GraphWork
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.cost.timing import (
    GRANULARITY,
    SHOWN_GRANULARITY,
    Placement,
    fitted_constants,
    run_time,
)
from vllm_qaic.graph.passes.expert_lanes import ExpertLanes
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.models.info import ModelInfo, ModelSize, ModelWork

# One layer of a Llama's graph has so many of each. The last two are in hidden widths a token.
_MATMULS = 9
_EXCHANGES = 4
_EXCHANGED = 6
_VECTOR_RESULTS = 27


def both_forms(size: ModelSize) -> ExpertForms | None:
    """Gather for as long as that reads no more than all the experts. None if there are none."""
    return ExpertForms(size.experts // size.chosen_experts) if size.chosen_experts else None


def multiply_adds(
    work: ModelWork, shape: Shape, context: int, gathers: bool = False, rings: Rings | None = None
) -> int:
    """What a card computes at one shape, padding included.

    A sliding window with no ring is only a mask, and saves nothing. A run that `gathers` applies
    only the chosen experts.
    """
    layers = sum(count for _, count in work.windows)
    spared = rings.layers * max(0, context - rings.length) if rings else 0
    attention = (context * layers - spared) * work.per_position
    each_token = (work.needed if gathers else work.computed) + attention
    logits = shape.sequences * shape.num_logits
    return shape.batch_size * shape.seq_len * each_token + logits * work.head


def weights_saved(work: ModelWork, tokens: int) -> int:
    """The weights that a run need not read if it gathers. Negative if it reads experts often."""
    return work.experts - tokens * (work.experts - (work.computed - work.needed))


@dataclass(frozen=True)
class ShapeCost:
    """Estimates a run's time on a card."""

    model: ModelInfo
    placement: Placement
    experts: ExpertForms | None = None
    rings: Rings | None = None
    lanes: ExpertLanes | None = None

    @classmethod
    def of(cls, model: ModelInfo, config: QaicConfig) -> "ShapeCost":
        """For the engine's chips and formats. So every back end gets a card's shapes."""
        chips = config.chips.count
        placement = Placement.of(PRODUCTS["ultra" if chips > 1 else "pro"], config)
        placement = placement._replace(stages=min(chips, placement.stages))
        forms = both_forms(model.size)
        if forms and GRANULARITY not in dict(config.compiler.extra_args):
            # As the rule for lanes will set it.
            placement = placement._replace(granularity=SHOWN_GRANULARITY)
        lanes = ExpertLanes(chips // placement.stages, placement.product.cores, longest=0)
        return cls(model, placement, forms, lanes=lanes if model.fits_lanes else None)

    def with_forms_of(self, spec: ProgramSpec) -> "ShapeCost":
        """For a program whose passes are chosen."""
        cost = replace(self, rings=spec.find(Rings))
        forms = spec.find(ExpertForms)
        return replace(cost, experts=forms, lanes=spec.find(ExpertLanes)) if forms else cost

    def seconds(self, shape: Shape, ctx_len: int) -> float:
        """The time of a run, less its reads of the KV cache, which are the same in any shape.

        A calibration does not count, or it would make each model compile again.
        """
        return sum(run_time(self.work(shape, ctx_len), self.placement, fitted_constants(), 0))

    def cheapest_first(self, spec: ProgramSpec) -> dict[Shape, float]:
        """The seconds of a program's shapes, in the order in which the runner tries them."""
        cost = self.with_forms_of(spec)
        seconds = {shape: cost.seconds(shape, spec.ctx_len) for shape in spec.shapes}
        return dict(sorted(seconds.items(), key=lambda pair: (pair[1], pair[0].cost)))

    def work(self, shape: Shape, ctx_len: int) -> GraphWork:
        """About what the graph would count."""
        size = self.model.size
        rows = shape.sequences
        tokens = shape.batch_size * shape.seq_len
        context = shape.context or ctx_len
        ring = self.rings
        in_ring = min(context, ring.length) if ring else context
        layers = self.model.attention_layers
        ring_widths = [layer.kv_width for layer in layers if ring and layer.window == ring.window]
        spared = len(ring_widths) * (context - in_ring)
        scores = tokens * size.heads * (size.layers * context - spared)
        hidden = tokens * size.layers * size.hidden_size
        kv = rows * (size.kv_per_token - sum(ring_widths)) * context
        rings = rows * sum(ring_widths) * in_ring
        gathers = bool(self.experts and self.experts.gathers(tokens))
        saved = weights_saved(self.model.work, tokens) if gathers else 0
        work = GraphWork(
            matmul_weights=size.matmul_weights - saved,
            kv=kv,
            rings=rings,
            other_state=2 * rows * size.state_per_slot,
            multiply_adds=multiply_adds(self.model.work, shape, context, gathers, ring),
            matmuls=_MATMULS * size.layers,
            # The values are masked, and the scores masked and normalised.
            vector_elements=(kv + rings) // 2 + 2 * scores + _VECTOR_RESULTS * hidden,
            exchanges=_EXCHANGES * size.layers,
            exchanged_elements=_EXCHANGED * hidden,
            host_bytes=4 * rows * shape.num_logits * (1 if shape.sampled else size.vocab_size),
            kv_heads=size.kv_heads,
        )
        if size.experts:
            work = with_experts(work, self.model, tokens, gathers, self.lanes)
        if self.placement.keeps_lanes and self.model.splits_by_head:
            groups = self.placement.chips // self.placement.stages
            work = with_head_groups(work, self.model, tokens, groups)
        return work
