"""Compare an embedder's vectors with those from transformers' hidden states."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import cosine_similarity
from tqdm import tqdm
from vllm import LLMEngine, PoolingParams

from vllm_qaic.features.pooling.head import Head

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# An embedder cannot write text of its own.
_SENTENCES = """\
The night train leaves at a quarter past ten, and reaches the coast before the bakeries open.
How do I reset my password if I no longer have the phone that gets the codes?
Revenue rose 4.2% in the third quarter, while the cost of shipping fell for the first time.
Simmer the lentils for twenty minutes, then stir in the spinach and the juice of one lemon.
The function returns None when the list is empty, and raises a ValueError for a negative index.
Antibiotics do nothing against viruses, so they will not shorten a cold.
cheap hotels near the old town
The tenant must give two months' notice in writing before the end of the lease."""


class EmbedderComparison:
    """Gives the same texts to an engine and to transformers' model, with one head after both."""

    measure = "cosine_distance"

    def __init__(self, engine: LLMEngine, model: "PreTrainedModel") -> None:
        self._engine = engine
        self._model = model
        self._head = Head(engine.model_config, engine.vllm_config.qaic_pooling)

    def texts(self, text: str | None, count: int) -> list[list[int]]:
        """A text for each line, until they have `count` tokens. A long line is cut short."""
        encode = self._engine.get_tokenizer().encode
        longest = min(count, self._engine.model_config.max_model_len)
        texts: list[list[int]] = []
        for line in filter(None, map(str.strip, (text or _SENTENCES).splitlines())):
            tokens = encode(line, truncation=True, max_length=longest)
            if (count := count - len(tokens)) < 0 and texts:
                break
            texts.append(tokens)
        return texts

    def run(self, texts: Sequence[Sequence[int]]) -> torch.Tensor:
        """The model's vectors, [texts, width]."""
        states = self._model(input_ids=torch.tensor(texts)).last_hidden_state.numpy()
        params = PoolingParams(task="embed", use_activation=True)
        return torch.stack([self._head.finish(own, texts[0], params) for own in states])

    def error(self, exact: torch.Tensor, other: torch.Tensor) -> float:
        """One less the cosine of two vectors."""
        return 1 - float(cosine_similarity(exact.double(), other.double(), -1))

    def compare(self, texts: Sequence[list[int]]) -> dict[str, float]:
        """The figures over the texts."""
        cosines = [
            1 - self.error(self.run([tokens])[0], self._served(tokens))
            for tokens in tqdm(texts, desc="Comparing", unit="text")
        ]
        return {
            "tokens": sum(map(len, texts)),
            "mean_cosine": sum(cosines) / len(cosines),
            "worst_cosine": min(cosines),
        }

    def _served(self, tokens: list[int]) -> torch.Tensor:
        self._engine.add_request("eval", {"prompt_token_ids": tokens}, PoolingParams(task="embed"))
        while not (outputs := self._engine.step()):
            pass
        return outputs[0].outputs.data
