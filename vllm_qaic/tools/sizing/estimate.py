"""Estimate an engine's latency and throughput on a card, by playing its scheduler's steps."""

import dataclasses
import functools
import statistics
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import ProgramSpec, Run, Shape
from vllm_qaic.cost.graph_work import GraphWork, WorkCounter
from vllm_qaic.cost.timing import Constants, Pipeline, Placement, RunTime, run_time
from vllm_qaic.export.exporter import trace_without_weights
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.four_bit import keep_four_bit
from vllm_qaic.planner.passes import apply_passes
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row

# Each client sends so many requests, one after another.
_REQUESTS_A_CLIENT = 3


class Traffic(NamedTuple):
    """Clients that start together. Each sends its next request as its last one ends."""

    input_len: int
    output_len: int
    concurrency: int


class Estimate(NamedTuple):
    """Means over the requests, as `vllm bench serve` reports them."""

    ttft_ms: float
    tpot_ms: float
    output_tokens_per_s: float
    requests_per_s: float
    # The largest part of the time, as a field of RunTime: of prefill, of decoding, and of both.
    ttft_bound: str
    tpot_bound: str
    throughput_bound: str


class ProgramCost:
    """The work of any shape of a model's programs. Making it traces the model, with no weights."""

    def __init__(self, config: PreTrainedConfig, spec: ProgramSpec | None = None) -> None:
        """`spec` gives the passes for a call of `work` that names no program."""
        self._config = config
        self._traced = trace_without_weights(config)
        self._spec = spec or ProgramSpec(2, 1, ())
        self._counters: dict[ProgramSpec, WorkCounter] = {}
        self._counted: dict[tuple[ProgramSpec, Shape], GraphWork] = {}

    def work(self, shape: Shape, ctx_len: int, spec: ProgramSpec | None = None) -> GraphWork:
        """One run of a program that has the passes of `spec`, and a context of `ctx_len`."""
        shape = shape._replace(context=shape.context or ctx_len)
        spec = _passes_of(spec or self._spec)
        if spec not in self._counters:
            model = self._traced.clone()
            apply_passes(model, spec, self._config)
            # For a placement with MXFP6, `run_time` counts them as rounded instead.
            keep_four_bit(model)
            self._counters[spec] = WorkCounter(model)
        if (spec, shape) not in self._counted:
            symbols = dataclasses.replace(spec, shapes=(*spec.shapes, shape)).symbols(shape)
            # A run reads the same of the state, however much of it there is.
            symbols |= {names.CTX_LEN: shape.context, names.FULL_BATCH_SIZE: shape.batch_size}
            self._counted[spec, shape] = self._counters[spec].count(symbols)
        return self._counted[spec, shape]


def _passes_of(spec: ProgramSpec) -> ProgramSpec:
    """A spec that is equal for all programs whose graphs do the same work."""
    # With this shape, the graph takes any context and any number of logits.
    general = Shape(2, 2, num_logits=2, context=2, chunk_rows=2 if spec.mixes else 1)
    pages = spec.pages and spec.pages._replace(blocks=2)
    return dataclasses.replace(spec, slots=1, shapes=(general,), mxint8_kv=False, pages=pages)


class Engine(NamedTuple):
    """An engine on a card, as far as its speed goes."""

    spec: ProgramSpec
    cheapest_first: Mapping[Shape, float]
    placement: Placement
    constants: Constants
    # The most tokens that the scheduler puts into one step.
    token_budget: int
    # Whether it schedules each step while the one before is under way.
    is_async: bool = True
    # How many requests its KV blocks can hold.
    most_running: int = sys.maxsize
    speculation: "Speculation | None" = None


class Speculation(NamedTuple):
    """An engine's drafts, as far as their speed goes."""

    # The most drafts of a request in a step, and the chance that each is accepted in its turn.
    drafts: int
    acceptance_rate: float
    # The program that drafts. None for a lookup, which is taken always to find something.
    cost: ProgramCost | None = None
    engine: Engine | None = None


@dataclasses.dataclass(eq=False)
class _Request:
    """A request in the played engine. Its times are in seconds."""

    sent: float
    computed: int = 0
    first_token: float = 0


class _Step(NamedTuple):
    """A step under way: when it ends, and the requests that then get a first or a last token."""

    end: float
    first: list[_Request]
    last: list[_Request]


def estimate(cost: ProgramCost, engine: Engine, traffic: Traffic) -> Estimate:
    """Play the traffic through the engine's loop.

    An idle engine starts on the first request that comes, and sees the others only after it has
    waited for the device.
    """
    runner = _Runner(cost, engine, traffic)
    on_their_way = deque(_Request(0) for _ in range(traffic.concurrency))
    unsent = traffic.concurrency * (_REQUESTS_A_CLIENT - 1)
    waiting: deque[_Request] = deque()
    running: list[_Request] = []
    steps: deque[_Step] = deque()
    ttfts = []
    tpots = []
    now = 0.0
    while on_their_way or waiting or running or steps:
        if not (waiting or running or steps):
            waiting.append(on_their_way.popleft())
        while waiting and _admits(engine, traffic, running):
            running.append(waiting.popleft())
        is_quiet = not (on_their_way or any(step.last for step in steps))
        if step := runner.start_step(running, now, is_quiet):
            steps.append(step)
            if engine.is_async and len(steps) == 1:
                continue
        now, first, last = steps.popleft()
        waiting += on_their_way
        on_their_way.clear()
        for request in first:
            request.first_token = now
            ttfts.append(now - request.sent)
        for request in last:
            tpots.append((now - request.first_token) / (traffic.output_len - 1))
            running.remove(request)
            if unsent:
                unsent -= 1
                on_their_way.append(_Request(now))
    return Estimate(
        1000 * statistics.fmean(ttfts),
        1000 * statistics.fmean(tpots),
        len(ttfts) * traffic.output_len / now,
        len(ttfts) / now,
        _bound(runner.chunks),
        _bound(runner.decodes or runner.chunks),
        _bound(runner.chunks + runner.decodes),
    )


def _admits(engine: Engine, traffic: Traffic, running: Sequence[_Request]) -> bool:
    """Whether the scheduler takes one more request."""
    most = min(engine.spec.slots, engine.most_running)
    if pages := engine.spec.pages:
        each = -(-(traffic.input_len + traffic.output_len) // pages.block_size)
        most = min(most, (pages.blocks - 1) // each)
    if engine.spec.mixes and any(request.computed < traffic.input_len for request in running):
        return False
    return len(running) < most


def _bound(runs: Sequence[RunTime]) -> str:
    return RunTime(*map(sum, zip(*runs, strict=True))).bound


class _Runner:
    """Schedules steps, packs them into runs as the real runner does, and keeps their times."""

    def __init__(self, cost: ProgramCost, engine: Engine, traffic: Traffic) -> None:
        self._cost = cost
        self._engine = engine
        self._input_len = traffic.input_len
        self._last_position = traffic.input_len + traffic.output_len - 1
        self._chunk = engine.spec.chunk
        self._contexts = sorted({engine.spec.context_len(shape) for shape in engine.spec.shapes})
        self._pipeline = Pipeline(engine.placement.stages)
        self._runs = functools.cache(self._pack)
        self._drafter = None
        if (given := engine.speculation) and given.cost and given.engine:
            self._drafter = _Runner(given.cost, given.engine, traffic)
        self.chunks: list[RunTime] = []
        self.decodes: list[RunTime] = []

    def start_step(self, running: Sequence[_Request], now: float, is_quiet: bool) -> _Step | None:
        """Advance the requests by one step, and queue its runs. None if there is nothing to run.

        If `is_quiet`, no request is about to join, and so the step may stand for many.
        """
        budget = self._engine.token_budget
        prefills = []
        stops = []
        first = []
        last = []
        for request in running:
            start = request.computed
            if start == self._last_position or not budget:
                continue
            tokens = min(max(1, self._input_len - start), self._chunk, budget)
            budget -= tokens
            request.computed += tokens
            if start < self._input_len:
                prefills.append((start, tokens))
            else:
                stops.append(request.computed)
            if request.computed == self._input_len:
                first.append(request)
            elif request.computed == self._last_position:
                last.append(request)
        if not (prefills or stops):
            return None
        context = next(length for length in self._contexts if length >= max(stops, default=0))
        if self._engine.spec.mixes and prefills and stops:
            runs = self._times(len(stops), context - 1, 1, sum(stops), prefills[0])
            self._queue([], runs, now)
            return _Step(self._pipeline.done_at, first, last)
        chunks = [
            run
            for at, count in prefills
            for runner in filter(None, (self, self._drafter))
            for run in runner._times(1, at, count, at + count)
        ]
        decodes = []
        if stops:
            repeats = 1
            if is_quiet and not chunks and len(stops) == len(running):
                # The steps before a request's end are played one by one.
                repeats = max(1, min(context, self._last_position - 3) - max(stops))
            for request in running:
                request.computed += repeats - 1
            held = sum(stops) + len(stops) * (repeats - 1) / 2
            once = self._token_times(len(stops), context, held)
            decodes = [RunTime(*(repeats * part for part in run)) for run in once]
        self._queue(chunks, decodes, now)
        return _Step(self._pipeline.done_at, first, last)

    def _token_times(self, rows: int, context: int, held: float) -> list[RunTime]:
        """What one more token for each row takes, with the number of drafts that is fastest."""
        best = self._times(rows, context - 1, 1, held)
        if (given := self._engine.speculation) is None:
            return best
        longest = given.drafts + 1
        verified = self._times(rows, context - longest, longest, held, drafts=given.drafts)
        drafting = []
        for count in range(1, longest):
            if self._drafter:
                # A head's first run also takes in the accepted tokens.
                has_states = self._drafter._engine.spec.hidden and count == 1
                tokens = longest if has_states else 1
                drafting += self._drafter._times(
                    rows, context - tokens, tokens, held, drafts=tokens - 1
                )
            made = sum(given.acceptance_rate**depth for depth in range(count + 1))
            each = [RunTime(*(part / made for part in run)) for run in verified + drafting]
            best = min(best, each, key=lambda runs: sum(map(sum, runs)))
        return best

    def _queue(self, chunks: list[RunTime], decodes: list[RunTime], now: float) -> None:
        # A decode run needs the tokens of the step before. A prompt's chunks can go ahead of it.
        sampled = max(now, self._pipeline.done_at)
        queued = [(now, run) for run in chunks] + [(sampled, run) for run in decodes]
        for at, run in queued if sampled > now else reversed(queued):
            self._pipeline.enqueue(at, sum(run))
        self.chunks += chunks
        self.decodes += decodes

    def _times(
        self,
        rows: int,
        start: int,
        tokens: int,
        held: float,
        chunk: tuple[int, int] | None = None,
        drafts: int = 0,
    ) -> list[RunTime]:
        """The runs of `rows` alike rows, which together hold `held` tokens of context.

        `chunk` is the start and the length of a prefill row that comes after them.
        """
        engine = self._engine
        return [
            run_time(work, engine.placement, engine.constants, share * (held + sum(chunk or ())))
            for work, share in self._runs(rows, start, tokens, chunk, drafts)
        ]

    def _pack(
        self, rows: int, start: int, tokens: int, chunk: tuple[int, int] | None, drafts: int
    ) -> list[tuple[GraphWork, float]]:
        """Each run's work, and the share of its context that one token of the rows fills."""
        spec = self._engine.spec
        sampled = spec.sampler is not None
        # A head wants only a row's last logits.
        verifies = bool(drafts and not spec.input_vocab)
        given = [
            Row(slot, start, [0] * tokens, True, verifies, sampled=sampled, drafts=drafts)
            for slot in range(rows)
        ]
        if chunk:
            given.append(Row(rows, chunk[0], [0] * chunk[1], True))
        held = sum(row.stop for row in given)
        return [
            (
                # No request of the traffic has an adapter, so a card reads none.
                self._cost.work(run.shape, spec.ctx_len, spec)._replace(adapters=0),
                run.filled(spec.context_len(run.shape)) / held,
            )
            for run in pack_rows(given, spec, self._engine.cheapest_first)[0]
            if isinstance(run, Run)
        ]
