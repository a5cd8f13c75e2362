"""Add to each request the sampling rules that depend on the engine's settings."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from vllm_qaic.compat import custom_logits_processors
from vllm_qaic.runtime.batching.protocols import InputProvider
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import RequestRow
from vllm_qaic.runtime.sampling import SamplingState
from vllm_qaic.runtime.sampling.processor_interfaces import NewRequest, make_processors
from vllm_qaic.runtime.sampling.processors import CustomRule, ProcessorPool
from vllm_qaic.runtime.sampling.reasoning_ends import ReasoningEnds
from vllm_qaic.runtime.sampling.thinking import ThinkingBudget

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput


class EngineRules(InputProvider):
    """Gives requests the custom logits processors, and their thinking budgets.

    It does so before the device's sampler is asked, which leaves a request with rules to the host.
    """

    def __init__(self, vllm_config: "VllmConfig") -> None:
        classes = custom_logits_processors(vllm_config.model_config.logits_processors)
        self._pool = (
            ProcessorPool(lambda: make_processors(classes, vllm_config)) if classes else None
        )
        self._ends = _reasoning_ends(vllm_config)
        # By request: the state that has the rules. A resumed request may get a new one.
        self._states: dict[str, SamplingState] = {}

    @property
    def is_needed(self) -> bool:
        """Whether any request of this engine can have such a rule."""
        return bool(self._pool or self._ends)

    def update(self, scheduled: "SchedulerOutput", requests: Mapping[str, Request]) -> None:
        """Take back the processors of the requests that have ended."""
        for request_id in scheduled.finished_req_ids:
            self._forget(request_id)

    def prepare(self, rows: Sequence[RequestRow]) -> None:
        """Add the rules to each state that lacks them."""
        for request in (row.request for row in rows):
            state = request.sampling
            if self._states.get(request.id) is state:
                continue
            self._forget(request.id)
            self._states[request.id] = state
            if self._pool:
                given = NewRequest(request.params, request.given_token_ids, len(request.prompt))
                state.add_custom(CustomRule(self._pool, given))
            budget = request.params.thinking_token_budget
            if self._ends and budget is not None and budget >= 0:
                state.rules.append(ThinkingBudget(budget, self._ends, request.prompt))

    def _forget(self, request_id: str) -> None:
        state = self._states.pop(request_id, None)
        if state and state.custom:
            state.custom.close()


def _reasoning_ends(vllm_config: "VllmConfig") -> ReasoningEnds | None:
    config = vllm_config.reasoning_config
    if config is None or not config.enabled:
        return None
    from vllm.reasoning import ReasoningParserManager
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
    structured = vllm_config.structured_outputs_config
    if structured.reasoning_parser_plugin:
        # vLLM imports it into this process only after the worker has loaded.
        ReasoningParserManager.import_reasoning_parser(structured.reasoning_parser_plugin)
    name = config.reasoning_parser or structured.reasoning_parser
    parser = ReasoningParserManager.get_reasoning_parser(name)(tokenizer) if name else None
    return ReasoningEnds(config, tokenizer, parser)
