"""Send traffic through vLLM's own scheduler, and record its steps.

The clients wait for their answers, so the steps do not depend on how long each takes. One record
therefore serves every placement of a program.
"""

import copy
import itertools
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from vllm import SamplingParams
from vllm.v1.request import Request

from vllm_qaic.compat import new_scheduler, runner_output
from vllm_qaic.errors import ConfigError
from vllm_qaic.frontend.start import apply_plan
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.planner.records import Plan

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput

# Each client sends so many requests, one after another.
_REQUESTS_A_CLIENT = 3
# So many steps before a request's end are scheduled one by one.
_LAST_STEPS = 3


class Traffic(NamedTuple):
    """Clients that start together. Each sends its next request as its last one ends."""

    input_len: int
    output_len: int
    concurrency: int


class Started(NamedTuple):
    """The engine has scheduled a step, and queues its runs."""

    # The start and the length of each piece of a prompt.
    prefills: tuple[tuple[int, int], ...]
    # How many tokens each decoding request holds after the step.
    stops: tuple[int, ...]
    # How many such steps it stands for, each with one token more in every row.
    repeats: int


class Finished(NamedTuple):
    """The engine has waited for the oldest step. Requests go by their numbers."""

    first_tokens: tuple[int, ...]
    last_tokens: tuple[int, ...]
    # Those that clients send at this moment. The first ones are sent at the start.
    sent: tuple[int, ...]


Event = Started | Finished


class Schedules:
    """Records the steps of the engines that differ from one config only by their plans."""

    def __init__(self, vllm_config: "VllmConfig", input_len: int, output_len: int) -> None:
        self._vllm_config = vllm_config
        self._lengths = (input_len, output_len)
        self._records: dict[object, list[Event]] = {}

    def of(self, plan: Plan, concurrency: int) -> list[Event]:
        """The events of a planned engine that has so many clients."""
        config = self._config_for(plan)
        cache = plan.settings.cache
        # vLLM keeps one block for itself.
        blocks = 1 + plan.settings.slots * -(-sum(self._lengths) // cache.block_size)
        # The default pool on the host follows the host that serves, which need not be this one.
        if cache.num_gpu_blocks_override or cache.kv_cache_memory_bytes or plan.spec.find(Pages):
            blocks = min(blocks, cache.num_gpu_blocks_override or plan.kv_blocks + 1)
        if (room := (blocks - 1) * cache.block_size) < sum(self._lengths) - 1:
            raise ConfigError(
                f"The KV blocks hold {room} tokens, and one request has {sum(self._lengths)}. "
                "Raise num_gpu_blocks_override or kv_cache_memory_bytes, or remove it."
            )
        key = (plan.settings.slots, plan.main.decoder.chunk, blocks, concurrency)
        if key not in self._records:
            traffic = Traffic(*self._lengths, concurrency)
            self._records[key] = _Recorder(config, blocks, traffic).run()
        return self._records[key]

    def _config_for(self, plan: Plan) -> "VllmConfig":
        config = copy.copy(self._vllm_config)
        for name in ("model_config", "cache_config", "scheduler_config", "parallel_config"):
            setattr(config, name, copy.copy(getattr(config, name)))
        apply_plan(config, plan)
        # The traffic has no shared prefix and no image. Drafts are timed apart.
        config.cache_config.enable_prefix_caching = False
        config.model_config.multimodal_config = None
        config.model_config.skip_tokenizer_init = True
        config.speculative_config = None
        config.kv_events_config = None
        return config


class _Recorder:
    """Drives a scheduler as vLLM's engine does, with a runner that draws any token."""

    def __init__(self, config: "VllmConfig", blocks: int, traffic: Traffic) -> None:
        self._scheduler = new_scheduler(config, blocks)
        self._is_async = config.scheduler_config.async_scheduling
        self._pool = (blocks - 1, config.cache_config.block_size)
        self._traffic = traffic
        self._params = SamplingParams(max_tokens=traffic.output_len, ignore_eos=True)
        self._on_their_way = deque(range(traffic.concurrency))
        self._unsent = iter(range(traffic.concurrency, traffic.concurrency * _REQUESTS_A_CLIENT))
        # Each step under way, with whether each of its requests draws a token.
        self._steps: deque[tuple[SchedulerOutput, dict[str, bool]]] = deque()
        self._answering: set[str] = set()
        self._events: list[Event] = []

    def run(self) -> list[Event]:
        """An idle engine starts on one request, and sees the others after it has waited."""
        scheduler = self._scheduler
        while self._on_their_way or scheduler.has_unfinished_requests() or self._steps:
            if not (scheduler.has_unfinished_requests() or self._steps):
                self._admit(1)
            if self._start() and self._is_async and len(self._steps) == 1:
                continue
            if self._steps:
                self._admit(len(self._on_their_way))
                self._finish()
        return self._events

    def _admit(self, count: int) -> None:
        for _ in range(count):
            prompt = [0] * self._traffic.input_len
            request = Request(str(self._on_their_way.popleft()), prompt, self._params, None)
            self._scheduler.add_request(request)

    def _start(self) -> bool:
        step = self._scheduler.schedule()
        if not step.total_num_scheduled_tokens:
            self._scheduler.update_from_output(step, runner_output([], sampled_token_ids=[]))
            return False
        requests = [self._scheduler.requests[key] for key in step.num_scheduled_tokens]
        prefills = []
        stops = []
        for request, count in zip(requests, step.num_scheduled_tokens.values(), strict=True):
            stop = request.num_computed_tokens
            if count > 1 or stop <= self._traffic.input_len:
                prefills.append((stop - count, count))
            else:
                stops.append(stop)
        self._steps.append((step, {r.request_id: not r.is_prefill_chunk for r in requests}))
        skipped = 0 if prefills else self._quiet_steps(stops)
        for request in requests if skipped else ():
            request.append_output_token_ids([0] * skipped)
            request.num_computed_tokens += skipped
        self._events.append(Started(tuple(prefills), tuple(stops), 1 + skipped))
        return True

    def _quiet_steps(self, stops: list[int]) -> int:
        """For how many more steps every running request will just decode."""
        if self._on_their_way or len(stops) < len(self._scheduler.running):
            return 0
        end = self._traffic.input_len + self._traffic.output_len - 1 - _LAST_STEPS
        blocks, block_size = self._pool
        free = round(blocks * (1 - self._scheduler.kv_cache_manager.usage))
        until_full = free // len(stops) * block_size + min(-stop % block_size for stop in stops)
        return max(0, min(end - max(stops) - 1, until_full))

    def _finish(self) -> None:
        step, draws = self._steps.popleft()
        requests = self._scheduler.requests
        first = [key for key in draws if draws[key] and key not in self._answering]
        self._answering.update(first)
        tokens = [[0] * does_draw for does_draw in draws.values()]
        self._scheduler.update_from_output(step, runner_output([*draws], sampled_token_ids=tokens))
        last = [key for key in draws if key not in requests]
        sent = tuple(itertools.islice(self._unsent, len(last)))
        self._on_their_way += sent
        self._events.append(Finished(tuple(map(int, first)), tuple(map(int, last)), sent))
