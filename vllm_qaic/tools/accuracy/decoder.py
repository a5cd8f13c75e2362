"""Compare a generating engine's logprobs with those of transformers."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm
from transformers import GenerationConfig
from vllm import LLMEngine, SamplingParams

from vllm_qaic.errors import ConfigError, DeviceError
from vllm_qaic.frontend.prompt_logprobs import LogprobBudget
from vllm_qaic.patch.request_scope import sharing

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The user's text is cut into pieces of at most so many tokens.
_PIECE = 512
# The model writes many short texts at once, since each step reads all of its weights.
_WRITTEN = 64
_WRITTEN_AT_ONCE = 16
_CHARACTERS_IN_A_TOKEN = 32


class DecoderComparison:
    """Gives the same tokens to an engine and to transformers' model."""

    measure = "kl"

    def __init__(self, engine: LLMEngine, model: "PreTrainedModel") -> None:
        self._engine = engine
        self._model = model
        # The engine must have room for the one token that it generates.
        self._longest = engine.model_config.max_model_len - 1

    def texts(self, text: str | None, count: int) -> list[list[int]]:
        """At most `count` tokens, in texts that each fit the context."""
        if text is None:
            return self._write(count)
        tokenizer = self._engine.get_tokenizer()
        text = text[: count * _CHARACTERS_IN_A_TOKEN]
        first = tokenizer.encode(text)[:1]
        # Each piece begins with BOS if the tokenizer adds that, as some models fail without it.
        start = first if first == [tokenizer.bos_token_id] else []
        tokens = tokenizer.encode(text, add_special_tokens=False)[:count]
        step = min(_PIECE, self._longest) - len(start)
        pieces = [start + tokens[at : at + step] for at in range(0, len(tokens), step)]
        if not pieces or len(pieces[0]) < 2:
            raise ConfigError("--text must have two tokens or more.")
        return [piece for piece in pieces if len(piece) > 1]

    def run(self, texts: Sequence[Sequence[int]]) -> torch.Tensor:
        """The model's logits after each token but the last, [texts, tokens, vocabulary]."""
        return self._model(input_ids=torch.tensor(texts)[:, :-1], use_cache=False).logits

    def error(self, exact: torch.Tensor, other: torch.Tensor) -> float:
        """The mean KL divergence between two results of `run`."""
        return float(_kl(exact.log_softmax(-1), other.log_softmax(-1)).mean())

    def compare(self, texts: Sequence[list[int]]) -> dict[str, float]:
        """The figures over all tokens of the texts."""
        columns = []
        for tokens in tqdm(texts, desc="Comparing", unit="text"):
            exact = self.run([tokens])[0].log_softmax(-1)
            served = self._served(tokens)
            places = (range(len(exact)), tokens[1:])
            agrees = exact.argmax(-1) == served.argmax(-1)
            columns.append(torch.stack([_kl(exact, served), agrees, served[places], exact[places]]))
        kl, agrees, served, exact = torch.cat(columns, 1).double()
        return {
            "tokens": len(kl),
            "mean_kl": float(kl.mean()),
            "worst_kl": float(kl.max()),
            "top_token_agreement": float(agrees.mean()),
            "perplexity": float((-served.mean()).exp()),
            "float32_perplexity": float((-exact.mean()).exp()),
        }

    def _write(self, count: int) -> list[list[int]]:
        """Sample from transformers' model, so that the text is the same for any engine's flags."""
        config = self._model.config.get_text_config()
        given = (getattr(config, name, None) for name in ("bos_token_id", "eos_token_id"))
        first = next((ids for ids in given if ids is not None), 0)
        length = min(_WRITTEN, self._longest, count)
        starts = torch.full((count // length, 1), first[0] if isinstance(first, list) else first)
        batches = starts.split(_WRITTEN_AT_ONCE)
        # In place of the model's own, which would end texts early or make them all alike.
        self._model.generation_config = GenerationConfig(
            do_sample=True, top_k=0, max_new_tokens=length - 1
        )
        texts = []
        progress = tqdm(total=len(batches) * (length - 1), desc="Writing text", unit="step")

        def count_step(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            progress.update()
            return scores

        with progress, torch.random.fork_rng([]):
            torch.manual_seed(self._engine.model_config.seed or 0)
            for ids in batches:
                settings = dict(attention_mask=torch.ones_like(ids), logits_processor=[count_step])
                texts += self._model.generate(input_ids=ids, **settings).tolist()
        return texts

    def _served(self, tokens: list[int]) -> torch.Tensor:
        """The engine's logprobs after each token but the last."""
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=-1, detokenize=False)
        # The logprobs stay tensors here, so they need no limit.
        with sharing(LogprobBudget(math.inf)):
            self._engine.add_request("eval", {"prompt_token_ids": tokens}, params)
        # vLLM's front end would make a Python object of each logprob, so this goes round it.
        while not (outputs := self._engine.engine_core.get_output().outputs):
            pass
        self._engine.abort_request(["eval"])
        if (found := outputs[0].new_prompt_logprobs_tensors) is None:
            raise DeviceError("The engine failed the request. Its log has the cause.")
        ids = found.logprob_token_ids[:, 1:].long()
        logprobs = found.logprobs[:, 1:]
        return torch.empty_like(logprobs).scatter_(1, ids, logprobs)


def _kl(exact: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The divergence at each position, from logprobs. Rounding could take a 0 below 0."""
    chances = exact.exp()
    return torch.where(chances > 0, chances * (exact - other), 0).sum(-1).clamp(min=0)
