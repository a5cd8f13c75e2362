"""Search for the settings that meet a target of latency or rate on the fewest cards."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.cost.products import Product, card_footprint
from vllm_qaic.cost.shapes import ShapeCost
from vllm_qaic.cost.timing import Placement
from vllm_qaic.errors import ConfigError
from vllm_qaic.planner.rules import choose_passes, plan_memory
from vllm_qaic.planner.rules.facts import Facts
from vllm_qaic.planner.shapes import choose_shapes
from vllm_qaic.tools.sizing.estimate import Engine, Estimate, ProgramCost, Traffic, estimate


class Targets(NamedTuple):
    """What a deployment must achieve. None sets no target."""

    max_ttft_ms: float | None
    max_tpot_ms: float | None
    requests_per_s: float | None
    # How many requests it must hold at once.
    concurrency: int | None


class Space(NamedTuple):
    """The values to try. Each format is a pair of switches: MXFP6 weights, and MXINT8 KV."""

    product: Product
    chips: Sequence[int]
    stages: Sequence[int]
    batches: Sequence[int]
    chunks: Sequence[int]
    formats: Sequence[tuple[bool, bool]]
    # None: as many as the targets need.
    replicas: int | None = None


class Candidate(NamedTuple):
    """Replicas of one program, and the estimate for one of them with every slot in use."""

    placement: Placement
    batch: int
    chunk: int
    replicas: int
    estimate: Estimate
    # The largest ratio by which it misses a target. At most 1, it meets them.
    excess: float

    @property
    def cards(self) -> int:
        """How many cards hold all the replicas."""
        return math.ceil(self.placement.chips * self.replicas / self.placement.product.chips)

    @property
    def output_tokens_per_s(self) -> float:
        """Of all the replicas together."""
        return self.replicas * self.estimate.output_tokens_per_s


@dataclasses.dataclass(frozen=True)
class Search:
    """One model and one kind of request, with the engine's settings that are not searched."""

    cost: ProgramCost
    # Their chips, formats, slots and chunk are replaced.
    facts: Facts
    performance_mode: str
    # Its placement, slots and shapes are replaced.
    engine: Engine
    # The bytes of weights beside the model's own, such as the adapters'.
    extra_bytes: float
    input_len: int
    output_len: int

    def run(self, space: Space, targets: Targets) -> list[Candidate]:
        """Every setting that fits. Those that meet the targets are first, by their cards."""
        candidates = []
        for batch, chunk in itertools.product(space.batches, space.chunks):
            for placement in self._placements(space):
                if (engine := self._engine(placement, batch, chunk)) is None:
                    continue
                result = estimate(
                    self.cost, engine, Traffic(self.input_len, self.output_len, batch)
                )
                needed = max(
                    (targets.concurrency or 1) / min(batch, self.engine.most_running),
                    (targets.requests_per_s or 0) / result.requests_per_s,
                )
                replicas = space.replicas or math.ceil(needed)
                excess = max(
                    needed / replicas,
                    result.ttft_ms / (targets.max_ttft_ms or math.inf),
                    result.tpot_ms / (targets.max_tpot_ms or math.inf),
                )
                candidates.append(Candidate(placement, batch, chunk, replicas, result, excess))
        return sorted(candidates, key=_rank)

    def _engine(self, placement: Placement, batch: int, chunk: int) -> Engine | None:
        """The engine that `vllm serve` would make of these settings. None if it would refuse."""
        given = self.facts.config
        config = dataclasses.replace(
            given,
            num_devices=placement.chips,
            mxfp6=placement.mxfp6,
            mxint8_kv=placement.mxint8_kv,
            compiler=dataclasses.replace(given.compiler, stages=placement.stages),
        )
        footprint = card_footprint(placement.mxfp6, placement.mxint8_kv)
        facts = self.facts._replace(config=config, footprint=footprint, slots=batch, chunk=chunk)
        cost = ShapeCost.of(facts.size, config)
        first = self.engine.spec
        try:
            memory = plan_memory(facts, placement.chips * placement.product.memory)
            memory = memory.with_weights(self.extra_bytes)
            memory.require(first.ctx_len, batch)
            spec = ProgramSpec(
                first.ctx_len,
                batch,
                choose_shapes(
                    config,
                    cost,
                    self.performance_mode,
                    first.ctx_len,
                    batch,
                    chunk,
                    pool=memory.pool_tokens,
                ),
                placement.mxfp6,
                placement.mxint8_kv,
                first.sampler,
                first.adapters,
                first.token_inputs,
            )
            spec, _ = choose_passes(facts, spec, memory)
        except ConfigError:
            return None
        order = cost.cheapest_first(spec)
        return self.engine._replace(spec=spec, cheapest_first=order, placement=placement)

    def _placements(self, space: Space) -> Iterator[Placement]:
        for chips, stages, formats in itertools.product(space.chips, space.stages, space.formats):
            if chips % stages == 0 and stages <= self.facts.size.layers:
                yield Placement(space.product, chips, stages, *formats)


def _rank(candidate: Candidate) -> tuple[float, ...]:
    """On as many cards, a setting that rounds less comes first, and then the faster."""
    rounding = candidate.placement.mxfp6 + candidate.placement.mxint8_kv
    return max(1, candidate.excess), candidate.cards, rounding, -candidate.output_tokens_per_s
