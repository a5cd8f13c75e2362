"""Estimate the speed of a dry run's engine, or of another plan for the same model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from vllm_qaic.cost.calibration import constants_for
from vllm_qaic.cost.power import chip_watts
from vllm_qaic.cost.timing import RunTime
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.planner.records import Plan, ProgramPlan
from vllm_qaic.planner.settings import MAIN
from vllm_qaic.program.programs import build_of
from vllm_qaic.tools.sizing.checks import check_estimate
from vllm_qaic.tools.sizing.dry_run import DryRun
from vllm_qaic.tools.sizing.engine_times import DecoderTimes, EngineTimes, PoolingTimes
from vllm_qaic.tools.sizing.estimate import Estimate
from vllm_qaic.tools.sizing.program_cost import ProgramCost
from vllm_qaic.tools.sizing.replay.clock import Clock, clock_for
from vllm_qaic.tools.sizing.replay.engine import Engine, Timings
from vllm_qaic.tools.sizing.replay.scheduler import require_pool, scheduler_of
from vllm_qaic.tools.sizing.service import (
    ENTRY_READ_BYTES_PER_S,
    ENTRY_WRITE_BYTES_PER_S,
    Prompts,
    Service,
)
from vllm_qaic.tools.sizing.timed_program import Cost, QuickCost, TimedProgram
from vllm_qaic.tools.sizing.traffic import Arrival, Traffic

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Each client sends so many requests, one after another.
_REQUESTS_A_CLIENT = 3
# A replay of arrivals has about so many of the scheduler's steps, and at least so many requests.
_STEPS = 6000
_FEWEST_REQUESTS = 160
# Beside a prompt's chunks, a request causes so many steps.
_STEPS_A_REQUEST = 5


class Estimator:
    """For one model, one card and one traffic. Its first estimate traces the model."""

    def __init__(self, run: DryRun, traffic: Traffic, acceptance_rate: float | None = None) -> None:
        check_estimate(run, traffic)
        self.run = run
        self.traffic = traffic
        self.acceptance_rate = acceptance_rate
        self.constants, self.calibration = constants_for(run.card)
        self._prompts = Prompts.of(traffic)
        self._costs: dict[object, ProgramCost] = {}

    def cost(self, plan: Plan, role: str = MAIN) -> ProgramCost:
        """Counts the graph of one of a plan's programs."""
        spec = plan.programs[role].spec
        if (key := (role, type(spec))) not in self._costs:
            config = build_of(self.run.vllm_config, plan, role, False).checkpoint.config
            self._costs[key] = ProgramCost(config, spec)
        return self._costs[key]

    def estimate(self, plan: Plan, clients: int, main: TimedProgram | None = None) -> Estimate:
        """For one replica that has so many clients. `main` may give its main program's times."""
        return self.with_clients(self.run.vllm_config, self.times(plan, main=main), clients)

    def times(
        self, plan: Plan, quick: bool = False, main: TimedProgram | None = None
    ) -> EngineTimes:
        """By the graphs, or with `quick` by the planner's formula wherever it has one."""
        require_pool(plan, self.traffic.longest)

        def timed(role: str, program: ProgramPlan) -> TimedProgram:
            has_formula = quick and isinstance(program.spec, ProgramSpec)
            cost: Cost = QuickCost.of(program) if has_formula else self.cost(plan, role)
            return TimedProgram(program, cost, self.run.product, self.constants)

        programs = {role: timed(role, own) for role, own in plan.programs.items()}
        programs |= {MAIN: main} if main else {}
        if plan.settings.task == "generate":
            return DecoderTimes(plan, programs, self.traffic, self.acceptance_rate)
        return PoolingTimes(plan, programs, self.traffic)

    def service(self, config: "VllmConfig", times: EngineTimes) -> Service:
        """What a typical request of the traffic takes of that engine."""
        has_chunks = config.scheduler_config.enable_chunked_prefill
        return Service(times, self.traffic, self._prompts, has_chunks)

    def with_clients(self, config: "VllmConfig", times: EngineTimes, clients: int) -> Estimate:
        """For one replica whose clients each wait for an answer before they send again."""
        arrivals = self.traffic.sample(clients * _REQUESTS_A_CLIENT)
        return self._replay(config, times, arrivals, clients)[0]

    def with_arrivals(
        self, config: "VllmConfig", times: EngineTimes, replicas: float, effort: int = 1
    ) -> Estimate:
        """For one of so many replicas. With more `effort`, that many times the requests count."""
        service = self.service(config, times)
        count = effort * self._count(service)
        estimate, _ = self._replay(config, times, self.traffic.sample(count, replicas))
        return self._under_load(estimate, service, count, replicas)

    def disaggregated(
        self,
        producer: tuple["VllmConfig", EngineTimes, int],
        consumer: tuple["VllmConfig", EngineTimes, int],
        hosts: float,
    ) -> Estimate:
        """For one of so many hosts, each of which has so many replicas in the two roles."""
        config, times, producers = producer
        consumers = consumer[2]
        service = self.service(config, times)
        count = self._count(service)
        arrivals = self.traffic.sample(count, hosts * consumers)
        # A producer gets the same requests, at its own rate.
        own = [a._replace(time=a.time * producers / consumers) for a in arrivals]
        first, timings = self._replay(config, times, own)
        sizes = np.array([times.plan.main.memory.kv(a.input_len, 1) for a in arrivals])
        waits = _written(timings, sizes) - timings.sent + sizes / ENTRY_READ_BYTES_PER_S
        later = [a._replace(time=a.time + wait) for a, wait in zip(arrivals, waits, strict=True)]
        second, _ = self._replay(*consumer[:2], later)
        second = dataclasses.replace(second, ttfts=second.ttfts + waits)
        second = self._under_load(second, self.service(*consumer[:2]), count, hosts * consumers)
        second = self._under_load(second, service, count, hosts * consumers, producers / consumers)
        first = self._at_rate(first, second.requests_per_s * consumers / producers)
        return dataclasses.replace(
            second,
            requests_per_s=consumers * second.requests_per_s,
            output_tokens_per_s=consumers * second.output_tokens_per_s,
            prefill=RunTime.total((first.prefill, second.prefill)),
            cards=producers * first.cards + consumers * second.cards,
            watts=producers * first.watts + consumers * second.watts,
        )

    def _count(self, service: Service) -> int:
        """How many requests a replay of arrivals has."""
        steps = service.chunks.mean() + _STEPS_A_REQUEST
        return max(_FEWEST_REQUESTS, int(_STEPS / steps / self.traffic.texts**0.5))

    def _under_load(
        self, estimate: Estimate, service: Service, count: int, replicas: float, more: float = 1
    ) -> Estimate:
        """Add what a short replay cannot show: a queue that grows for longer than it lasts.

        The engine has `more` times the replicas that the sample was drawn for.
        """
        prefill, decode = (seconds / more for seconds in (service.prefill, service.decode))
        backlog = self.traffic.backlog(count, replicas, prefill, decode)
        # The requests that have a slot are part of it, and hold up no first token.
        ttfts = np.maximum(estimate.ttfts, backlog - service.slots * service.decode)
        offered = (self.traffic.requests_per_s or 0) / replicas
        load = max(estimate.load or 0, offered * (prefill + decode))
        served = offered if load < 1 else min(offered, estimate.requests_per_s)
        return dataclasses.replace(self._at_rate(estimate, served), ttfts=ttfts, load=load)

    def _at_rate(self, estimate: Estimate, rate: float) -> Estimate:
        """A sample may leave out quiet hours, in which the chips idle."""
        share = rate / estimate.requests_per_s
        product = self.run.product
        chips = estimate.cards * product.chips
        idle = chips * chip_watts(product)
        return dataclasses.replace(
            estimate,
            requests_per_s=rate,
            output_tokens_per_s=share * estimate.output_tokens_per_s,
            watts=min(chips * product.watts, idle + share * (estimate.watts - idle)),
        )

    def _replay(
        self,
        config: "VllmConfig",
        times: EngineTimes,
        arrivals: Sequence[Arrival],
        clients: int | None = None,
    ) -> tuple[Estimate, Timings]:
        traffic = self.traffic
        plan = times.plan
        decodes = isinstance(times, DecoderTimes) and not times.only_prefills
        if not decodes:
            arrivals = [arrival._replace(output_len=1) for arrival in arrivals]
        caches = plan.settings.cache.prefix_caching and not times.gets_prompts
        prefix_len = traffic.prefix_len * caches
        clock = clock_for(times)
        texts = [arrival for arrival in arrivals for _ in range(traffic.texts)]
        engine = Engine(scheduler_of(config, plan, bool(prefix_len)), clock, texts, prefix_len)
        by_text = engine.run(clients, traffic.texts)
        timings = Timings(*(own.reshape(-1, traffic.texts).max(1) for own in by_text))
        outputs = np.array([arrival.output_len for arrival in arrivals])
        per_request = functools.partial(_per_request, requests=len(arrivals))
        estimate = Estimate(
            ttfts=timings.first - timings.sent,
            tpots=(timings.last - timings.first)[outputs > 1] / (outputs[outputs > 1] - 1),
            requests_per_s=len(arrivals) / clock.now,
            output_tokens_per_s=decodes * int(outputs.sum()) / clock.now,
            prefill=per_request(clock.prefills + clock.encodings),
            decode=per_request(clock.decodes),
            load=None,
            cards=plan.chips / self.run.product.chips,
            watts=self._watts(times, clock),
        )
        return estimate, timings

    def _watts(self, times: EngineTimes, clock: Clock) -> float:
        """Each chip of a pipeline works for its own stage's part of a run."""
        product = self.run.product
        main = times.main.placement
        prefill, decode, encoding = (
            sum(map(sum, runs)) / clock.now
            for runs in (clock.prefills, clock.decodes, clock.encodings)
        )
        own = chip_watts(product, prefill / main.stages, decode / main.stages)
        encoder = times.plan.encoder
        # An encoder on shared chips has only some of their cores.
        encoders = (
            encoder.config.chips.count * (encoder.cores / product.cores or 1) if encoder else 0
        )
        idle = chip_watts(product)
        busy = main.chips * (own - idle) + encoders * (chip_watts(product, encoding) - idle)
        return times.plan.chips * idle + min(busy, times.plan.chips * (product.watts - idle))


def _per_request(runs: Sequence[RunTime], requests: int) -> RunTime:
    return RunTime.total(runs).scaled(1 / requests)


def _written(timings: Timings, sizes: np.ndarray) -> np.ndarray:
    """When each entry is in the store. A producer writes one at a time."""
    written = np.empty(len(sizes))
    free = 0.0
    for number in timings.first.argsort():
        free = max(free, timings.first[number]) + sizes[number] / ENTRY_WRITE_BYTES_PER_S
        written[number] = free
    return written
