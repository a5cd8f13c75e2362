"""Drive a scheduler as vLLM's engine does, with a runner that draws any token."""

import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from vllm import SamplingParams
from vllm.v1.request import Request

from vllm_qaic.compat import runner_output
from vllm_qaic.tools.sizing.replay.clock import Clock, Step
from vllm_qaic.tools.sizing.traffic import Arrival

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler

# A client's next request comes too late for the step that is scheduled as its last one ends.
_INSTANT = 1e-7


class Timings(NamedTuple):
    """When each request was sent, and when it got its first token and its last."""

    sent: np.ndarray
    first: np.ndarray
    last: np.ndarray


@functools.cache
def _params(output_len: int) -> SamplingParams:
    return SamplingParams(max_tokens=output_len, ignore_eos=True)


class Engine:
    """One replay. `prefix_len` is the tokens that each id of a prefix stands for, or 0."""

    def __init__(
        self, scheduler: "Scheduler", clock: Clock, arrivals: Sequence[Arrival], prefix_len: int
    ) -> None:
        self._scheduler = scheduler
        self._clock = clock
        self._arrivals = arrivals
        self._prefix_len = prefix_len
        self._block_size = scheduler.cache_config.block_size
        self._timings = Timings(*np.full((3, len(arrivals)), np.nan))
        self._coming: deque[tuple[float, int]] = deque()
        self._unsent: deque[int] = deque()
        self._begun: set[str] = set()
        self._answering: set[str] = set()
        # Each step under way, with whether each of its requests draws a token, and its end.
        self._steps: deque[tuple[SchedulerOutput, dict[str, bool], float]] = deque()

    def run(self, clients: int | None = None, together: int = 1) -> Timings:
        """Requests come at their own times, unless there are `clients`.

        Those start together. Each sends `together` requests, and more when they have ended.
        """
        numbers = range(len(self._arrivals))
        if clients:
            sending = numbers[: clients * together]
            self._coming += ((n // together * _INSTANT, n) for n in sending)
            self._unsent += numbers[len(sending) :]
        else:
            self._coming += sorted((self._arrivals[n].time, n) for n in numbers)
        scheduler = self._scheduler
        is_async = scheduler.scheduler_config.async_scheduling
        ended = 0
        while (is_busy := self._steps or scheduler.has_unfinished_requests()) or self._coming:
            if not is_busy:
                self._clock.wait_until(self._coming[0][0])
            self._admit()
            if self._start() and is_async and len(self._steps) == 1:
                continue
            ended += self._finish() if self._steps else 0
            while self._unsent and ended >= together:
                ended -= together
                time = self._clock.now + _INSTANT
                self._coming += ((time, self._unsent.popleft()) for _ in range(together))
        return self._timings

    def _admit(self) -> None:
        while self._coming and self._coming[0][0] <= self._clock.now:
            time, number = self._coming.popleft()
            self._timings.sent[number] = time
            _, input_len, output_len, _, earlier = self._arrivals[number]
            if self._prefix_len and earlier[0]:
                self._cache_earlier(
                    number, min(input_len, earlier[0] * self._prefix_len), earlier[1]
                )
            hasher = self._new_hashes if self._prefix_len else None
            params = _params(output_len)
            request = Request(str(number), [0] * input_len, params, None, block_hasher=hasher)
            self._scheduler.add_request(request)
            if self._clock.gets_prompts:
                request.num_computed_tokens = input_len - 1
                # A consumer takes one entry in a step.
                return

    def _cache_earlier(self, number: int, tokens: int, age: int) -> None:
        """Cache what a request before the sample has left, unless it would be gone by now."""
        manager = self._scheduler.kv_cache_manager
        if age <= manager.block_pool.num_gpu_blocks * self._block_size:
            request = Request(
                str(number), [0] * tokens, _params(1), None, block_hasher=self._new_hashes
            )
            if manager.allocate_slots(request, tokens) is not None:
                manager.free(request)

    def _new_hashes(self, request: Request) -> list[bytes]:
        """A block is named by the prefix that it lies in, or else by its own request."""
        arrival = self._arrivals[int(request.request_id)]
        size = self._block_size
        ends = range((len(request.block_hashes) + 1) * size, request.num_tokens + 1, size)
        shared = min(arrival.input_len, len(arrival.prefix) * self._prefix_len)
        return [
            b"%d in %d" % (end, hash(arrival.prefix[: -(-end // self._prefix_len)]))
            if end <= shared
            else b"%d of %s" % (end, request.request_id.encode())
            for end in ends
        ]

    def _start(self) -> bool:
        scheduler = self._scheduler
        output = scheduler.schedule()
        if not output.total_num_scheduled_tokens:
            scheduler.update_from_output(output, runner_output([], sampled_token_ids=[]))
            return False
        step = Step([], [], [], [])
        draws = {}
        decoding = []
        for key, count in output.num_scheduled_tokens.items():
            request = scheduler.requests[key]
            stop = request.num_computed_tokens
            draws[key] = not request.is_prefill_chunk
            pieces = step.prefills if key in self._begun or stop == count else step.hits
            if key not in self._begun:
                self._begun.add(key)
                step.admitted.append((self._arrivals[int(key)], stop - count))
            if count > 1:
                pieces.append((stop - count, count))
            else:
                step.stops.append(stop)
                decoding.append(request)
        more = self._more_tokens(step, decoding) if decoding else 0
        for request in decoding if more else ():
            scheduler.kv_cache_manager.allocate_slots(request, more)
            request.append_output_token_ids([0] * more)
            request.num_computed_tokens += more
        self._steps.append((output, draws, self._clock.start(step, 1 + more)))
        return True

    def _more_tokens(self, step: Step, decoding: Sequence[Request]) -> int:
        """How many further tokens each decoding request gets with this step.

        That is its accepted drafts, or all its tokens until the scheduler has something to decide.
        """
        room = min(
            r.num_prompt_tokens + r.max_tokens - 1 - stop if stop > r.num_prompt_tokens else 0
            for r, stop in zip(decoding, step.stops, strict=True)
        )
        if not room:
            return 0
        more = self._clock.accepted_drafts(step.stops)
        if len(decoding) == len(self._scheduler.running):
            until = self._coming[0][0] if self._coming else math.inf
            more = max(more, self._clock.tokens_before(until, step.stops, room))
        size = self._block_size
        free = self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        if free * size < min(room, more) * len(decoding) + size * len(decoding):
            room = min(room, free // len(decoding) * size + min(-s % size for s in step.stops))
        return min(room, more)

    def _finish(self) -> int:
        """Wait for the oldest step. Returns how many requests end with it."""
        output, draws, end = self._steps.popleft()
        self._clock.wait_until(end)
        tokens = [[0] * does_draw for does_draw in draws.values()]
        self._scheduler.update_from_output(
            output, runner_output([*draws], sampled_token_ids=tokens)
        )
        ended = 0
        for key, does_draw in draws.items():
            if does_draw and key not in self._answering:
                self._answering.add(key)
                self._timings.first[int(key)] = self._clock.now
            if does_draw and key not in self._scheduler.requests:
                self._timings.last[int(key)] = self._clock.now
                ended += 1
        return ended
