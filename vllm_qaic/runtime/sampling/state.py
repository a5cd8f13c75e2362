"""What the sampler knows about one request."""

from typing import TYPE_CHECKING, Protocol

from vllm_qaic.runtime.sampling.kernel import Floats
from vllm_qaic.runtime.sampling.penalties import Penalties
from vllm_qaic.runtime.sampling.seeds import seed_key
from vllm_qaic.runtime.sampling.token_rules import AllowedTokens, BadWords, LogitBias, MinTokens
from vllm_qaic.runtime.sampling.whisper_rules import WHISPER_ARGUMENT, whisper_rules

if TYPE_CHECKING:
    from vllm import SamplingParams

    from vllm_qaic.runtime.sampling.processors import CustomRule

# vLLM's threshold.
_GREEDY_BELOW = 1e-5


class Rule(Protocol):
    """A logits processor for one request."""

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Change a row of logits in place, given what the request has generated."""


class SamplingState:
    """A request's settings and output. It lasts as long as the request, through any preemption.

    `output_token_ids` may only grow. Whoever appends to it, the rules and the seed follow.
    """

    def __init__(self, params: "SamplingParams", prompt_token_ids: list[int]) -> None:
        self.output_token_ids: list[int] = []
        # Each value gets one type, or Numba would compile again in the middle of a step.
        self.temperature = float(params.temperature)
        self.greedy = self.temperature < _GREEDY_BELOW
        self.min_p = float(params.min_p)
        self.top_k = int(min(params.top_k, 2**31))
        self.top_p = float(params.top_p)
        self.key = None if params.seed is None else seed_key(int(params.seed))
        self.logprob_count: int | None = params.num_logprobs
        self.logprob_token_ids: list[int] | None = params.logprob_token_ids or None
        self.has_grammar = params.structured_outputs is not None
        self.custom: CustomRule | None = None
        self.rules, penalties = _rules_in_order(params, prompt_token_ids)
        self._custom_at = len(self.rules)
        self.rules += penalties

    @property
    def only_random(self) -> bool:
        """Whether its tokens are drawn at random, with no rule, processor or logprobs."""
        extras = self.rules or self.custom or self.has_grammar or self.logprob_count is not None
        return not (self.greedy or extras)

    def add_custom(self, custom: "CustomRule") -> None:
        """Add the engine's logits processors, before or after the penalties as vLLM has them."""
        self.custom = custom
        self.rules.insert(len(self.rules) if custom.after_penalties else self._custom_at, custom)


def _rules_in_order(
    params: "SamplingParams", prompt_token_ids: list[int]
) -> tuple[list[Rule], list[Rule]]:
    """The rules that come before custom processors, and those that come after."""
    later: list[Rule] = []
    rules: list[Rule] = []
    if params.allowed_token_ids:
        rules.append(AllowedTokens(params.allowed_token_ids))
    if params.bad_words_token_ids:
        rules.append(BadWords(params.bad_words_token_ids))
    if params.min_tokens:
        rules.append(MinTokens(params.min_tokens, params.all_stop_token_ids))
    if params.logit_bias:
        rules.append(LogitBias(params.logit_bias))
    if Penalties.wanted(params):
        later.append(Penalties(params, prompt_token_ids))
    later += whisper_rules((params.extra_args or {}).get(WHISPER_ARGUMENT))
    return rules, later
