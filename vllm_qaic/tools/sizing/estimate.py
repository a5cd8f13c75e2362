"""Estimate an engine's latency and throughput on a card, by timing its scheduler's steps."""

import functools
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from vllm_qaic.backends.protocol import Run
from vllm_qaic.cost.graph_work import GraphWork
from vllm_qaic.cost.products import Product
from vllm_qaic.cost.timing import Constants, Pipeline, Placement, RunTime, run_time
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.shape import Shape
from vllm_qaic.planner.records import ProgramPlan
from vllm_qaic.runtime.batching.pack import pack_rows, prefills_apart
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.tools.sizing.program_cost import ProgramCost
from vllm_qaic.tools.sizing.schedule import Event, Started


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


class TimedProgram:
    """Packs rows into a program's runs as the real runner does, and gives their times."""

    def __init__(
        self, program: ProgramPlan, cost: ProgramCost, product: Product, constants: Constants
    ) -> None:
        self.spec = program.decoder
        self.is_head = program.model.head is not None
        self.block = program.model.head.block if program.model.head else None
        self.placement = Placement.of(product, program.config, program.cores)
        self._shapes = program.cheapest_first
        self._cost = cost
        self.constants = constants
        self._work = functools.cache(self._count)
        self._runs = functools.cache(self._pack)

    def times(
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
        return [
            self.time(shape, share * (held + sum(chunk or ())))
            for shape, share in self._runs(rows, start, tokens, chunk, drafts)
        ]

    def block_time(self, rows: int, held: float) -> RunTime:
        """The one run in which a block draft drafts for so many rows."""
        assert self.block is not None
        steps = (s for s in self._shapes if s.sampled and s.num_logits == self.block.width)
        shape = next(shape for shape in steps if shape.batch_size >= rows)
        return self.time(shape, held / (shape.batch_size * self.spec.ctx_len))

    def time(self, shape: Shape, filled: float = 1) -> RunTime:
        """One run, in which tokens fill this share of the rows' context."""
        return run_time(self._work(shape), self.placement, self.constants, filled)

    def _count(self, shape: Shape) -> GraphWork:
        # No request of the traffic has an adapter, so a card reads none.
        return self._cost.work(shape, self.spec.ctx_len, self.spec)._replace(adapters=0)

    def _pack(
        self, rows: int, start: int, tokens: int, chunk: tuple[int, int] | None, drafts: int
    ) -> list[tuple[Shape, float]]:
        """Each run's shape, and the share of its context that one token of the rows fills."""
        spec = self.spec
        sampled = spec.find(DeviceSampler) is not None
        # A head wants only a row's last logits.
        verifies = bool(drafts) and not self.is_head
        given = [
            Row(slot, start, [0] * tokens, True, verifies, sampled=sampled, drafts=drafts)
            for slot in range(rows)
        ]
        if chunk:
            given.append(Row(rows, chunk[0], [0] * chunk[1], True))
        held = sum(row.stop for row in given)
        return [
            (run.shape, run.filled(spec.context_len(run.shape)) / held)
            for run in pack_rows(given, spec, self._shapes)[0]
            if isinstance(run, Run)
        ]


class Speculation(NamedTuple):
    """An engine's drafts, as far as their speed goes."""

    # The most drafts of a request in a step, and the chance that each is accepted in its turn.
    drafts: int
    acceptance_rate: float
    # None for a lookup, which is taken always to find something.
    program: TimedProgram | None = None


def estimate(
    events: Sequence[Event],
    output_len: int,
    program: TimedProgram,
    speculation: Speculation | None = None,
) -> Estimate:
    """Put a time to each of an engine's events."""
    card = _Card(program, speculation)
    ends: deque[float] = deque()
    sent: dict[int, float] = defaultdict(float)
    first_tokens: dict[int, float] = {}
    tpots: list[float] = []
    now = 0.0
    for event in events:
        if isinstance(event, Started):
            ends.append(card.start(event, now))
            continue
        now = ends.popleft()
        first_tokens |= dict.fromkeys(event.first_tokens, now)
        tpots += ((now - first_tokens[request]) / (output_len - 1) for request in event.last_tokens)
        sent.update(dict.fromkeys(event.sent, now))
    return Estimate(
        1000 * statistics.fmean(time - sent[request] for request, time in first_tokens.items()),
        1000 * statistics.fmean(tpots),
        len(tpots) * output_len / now,
        len(tpots) / now,
        _bound(card.chunks),
        _bound(card.decodes or card.chunks),
        _bound(card.chunks + card.decodes),
    )


def _bound(runs: Sequence[RunTime]) -> str:
    return RunTime(*map(sum, zip(*runs, strict=True))).bound


class _Card:
    """Queues the runs of each step, and keeps their times."""

    def __init__(self, program: TimedProgram, speculation: Speculation | None) -> None:
        self._program = program
        self._speculation = speculation
        self._drafter = speculation and speculation.program
        self._contexts = sorted(set(map(program.spec.context_len, program.spec.shapes)))
        self._pipeline = Pipeline(program.placement.stages)
        self.chunks: list[RunTime] = []
        self.decodes: list[RunTime] = []

    def start(self, step: Started, now: float) -> float:
        """Queue a step's runs, and give the time at which they are done."""
        prefills, stops, _ = step
        if prefills and stops and not prefills_apart(self._program.spec):
            start = self._context_for(max(stops)) - 1
            decodes = self._program.times(len(stops), start, 1, sum(stops), prefills[0])
            prefills = prefills[1:]
        else:
            decodes = self._decode(step) if stops else []
        chunks = [
            run
            for at, count in prefills
            for program in filter(None, (self._program, self._drafter))
            for run in program.times(1, at, count, at + count)
        ]
        # A decode run needs the tokens of the step before. A prompt's chunks can go ahead of it.
        sampled = max(now, self._pipeline.done_at)
        queued = [(now, run) for run in chunks] + [(sampled, run) for run in decodes]
        for at, run in queued if sampled > now else reversed(queued):
            self._pipeline.enqueue(at, sum(run))
        self.chunks += chunks
        self.decodes += decodes
        return self._pipeline.done_at

    def _context_for(self, stop: int) -> int:
        return next(length for length in self._contexts if length >= stop)

    def _decode(self, step: Started) -> list[RunTime]:
        """The decode runs of a step and its repeats, added up for each compute context."""
        rows = len(step.stops)
        longest = max(step.stops)
        runs = []
        done = 0
        while done < step.repeats:
            context = self._context_for(longest + done)
            count = min(step.repeats - done, context - longest - done + 1)
            held = sum(step.stops) + rows * (done + (count - 1) / 2)
            once = self._token_times(rows, context, held)
            runs.append(RunTime(*(count * sum(parts) for parts in zip(*once, strict=True))))
            done += count
        # Each of them waits for the one before.
        return [RunTime(*map(sum, zip(*runs, strict=True)))] if step.repeats > 1 else once

    def _token_times(self, rows: int, context: int, held: float) -> list[RunTime]:
        """What one more token for each row takes, with the number of drafts that is fastest."""
        best = self._program.times(rows, context - 1, 1, held)
        if (given := self._speculation) is None:
            return best
        longest = given.drafts + 1
        verified = self._program.times(rows, context - longest, longest, held, drafts=given.drafts)
        drafter = self._drafter
        block = drafter and drafter.block
        drafting = [drafter.block_time(rows, held)] if drafter and block else []
        for count in range(1, 1 + block.drafts if block else longest):
            if drafter and not block:
                # A head's first run also takes in the accepted tokens.
                tokens = longest if drafter.is_head and count == 1 else 1
                drafting += drafter.times(rows, context - tokens, tokens, held, drafts=tokens - 1)
            made = sum(given.acceptance_rate**depth for depth in range(count + 1))
            each = [RunTime(*(part / made for part in run)) for run in verified + drafting]
            best = min(best, each, key=lambda runs: sum(map(sum, runs)))
        return best
