"""Estimate an engine's latency and throughput on a card, by playing its scheduler's steps."""

import dataclasses
import functools
import statistics
from collections import deque
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedConfig

from vllm_qaic.backends.card.timing import Placement, RunTime, fitted_constants, run_time
from vllm_qaic.backends.protocol import ProgramSpec, Run, Shape
from vllm_qaic.batching.pack import pack_rows
from vllm_qaic.batching.row import Row
from vllm_qaic.export.exporter import trace_without_weights
from vllm_qaic.graph import names
from vllm_qaic.graph.work import GraphWork, WorkCounter
from vllm_qaic.planner.build import add_optional_inputs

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
    """The work of any shape of one model's program. Making it traces the model, with no weights."""

    def __init__(self, config: PreTrainedConfig, spec: ProgramSpec | None = None) -> None:
        """`spec` gives the adapters and the sampler, if there are any. Its shapes do not matter."""
        model = trace_without_weights(config)
        # With these two inputs, the graph takes any context and any number of logits.
        general = (Shape(1, 2, num_logits=2, context=2),)
        spec = dataclasses.replace(spec or ProgramSpec(2, 1, ()), shapes=general)
        add_optional_inputs(model, spec, config)
        self._spec = spec
        self._counter = WorkCounter(model)
        self._counted: dict[Shape, GraphWork] = {}

    def work(self, shape: Shape, ctx_len: int) -> GraphWork:
        """One run of a program that is compiled for a context of `ctx_len`."""
        shape = shape._replace(context=shape.context or ctx_len)
        if shape not in self._counted:
            symbols = dataclasses.replace(self._spec, shapes=(shape,)).symbols(shape)
            # A run reads the same of the state, however much of it there is.
            symbols |= {names.CTX_LEN: shape.context, names.FULL_BATCH_SIZE: shape.batch_size}
            self._counted[shape] = self._counter.count(symbols)
        return self._counted[shape]


@dataclasses.dataclass
class _Request:
    """A request in the played engine. Its times are in seconds."""

    sent: float
    computed: int = 0
    first_token: float = 0


def estimate(
    cost: ProgramCost, spec: ProgramSpec, placement: Placement, traffic: Traffic, token_budget: int
) -> Estimate:
    """`token_budget` is the most tokens that the scheduler puts into one step."""
    times = _RunTimes(cost, spec, placement)
    last_position = traffic.input_len + traffic.output_len - 1
    waiting = deque(_Request(0) for _ in range(traffic.concurrency))
    unsent = traffic.concurrency * (_REQUESTS_A_CLIENT - 1)
    running: list[_Request] = []
    ttfts = []
    tpots = []
    now = 0.0
    prefill = np.zeros(len(RunTime._fields))
    decode = np.zeros(len(RunTime._fields))
    while waiting or running:
        while waiting and len(running) < spec.slots:
            running.append(waiting.popleft())
        chunks, decodes = _step(running, times, traffic.input_len, token_budget)
        prefill += sum(chunks)
        decode += sum(decodes)
        # Stages work on several runs at once, and the step ends when its last run has left them.
        seconds = [float(parts.sum()) for parts in (*decodes, *chunks)]
        now += seconds[0] + sum(seconds[1:]) / placement.stages
        for request in running:
            if request.computed >= traffic.input_len and not request.first_token:
                request.first_token = now
                ttfts.append(now - request.sent)
            if request.computed == last_position:
                tpots.append((now - request.first_token) / (traffic.output_len - 1))
                if unsent:
                    unsent -= 1
                    waiting.append(_Request(now))
        running = [request for request in running if request.computed < last_position]
    return Estimate(
        1000 * statistics.fmean(ttfts),
        1000 * statistics.fmean(tpots),
        len(ttfts) * traffic.output_len / now,
        len(ttfts) / now,
        *(RunTime(*parts).bound for parts in (prefill, decode, prefill + decode)),
    )


class _RunTimes:
    """The times of the runs into which the runner would pack some rows, each as RunTime's parts."""

    def __init__(self, cost: ProgramCost, spec: ProgramSpec, placement: Placement) -> None:
        self._cost = cost
        self._placement = placement
        self.spec = spec
        self.of = functools.cache(self._pack)
        self.contexts = sorted({spec.context_len(shape) for shape in spec.shapes})

    def _pack(self, rows: int, start: int, tokens: int) -> list[np.ndarray]:
        sampled = self.spec.sampler is not None
        given = [Row(slot, start, [0] * tokens, True, sampled=sampled) for slot in range(rows)]
        shapes = [run.shape for run in pack_rows(given, self.spec)[0] if isinstance(run, Run)]
        works = (self._cost.work(shape, self.spec.ctx_len) for shape in shapes)
        return [np.array(run_time(work, self._placement, fitted_constants())) for work in works]


def _step(
    running: list[_Request], times: _RunTimes, input_len: int, budget: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Advance the requests by one step. Gives the times of its prefill runs and its decode runs."""
    chunks: list[np.ndarray] = []
    stops = []
    for request in running:
        tokens = min(max(1, input_len - request.computed), times.spec.chunk, budget)
        if tokens == 1:
            stops.append(request.computed + 1)
        elif tokens:
            chunks += times.of(1, request.computed, tokens)
        request.computed += tokens
        budget -= tokens
    if not stops:
        return chunks, []
    context = next(length for length in times.contexts if length >= max(stops))
    return chunks, times.of(len(stops), context - 1, 1)
