"""The scores of two texts' vectors, by sentence-transformers' names. Higher means more alike."""

from collections.abc import Callable

import torch

# sentence-transformers' score for a document whose every token is skipped.
_EMPTY_DOCUMENT = -1e9

Similarity = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _max_sim(query: torch.Tensor, document: torch.Tensor) -> torch.Tensor:
    if not len(document):
        return torch.tensor(_EMPTY_DOCUMENT)
    return (query @ document.T).amax(1).sum()


# For two vectors [width]. The first is the default.
OF_VECTORS: dict[str, Similarity] = {
    "cosine": lambda first, second: torch.cosine_similarity(first, second, dim=0),
    "dot": torch.dot,
    "euclidean": lambda first, second: -torch.dist(first, second, 2),
    "manhattan": lambda first, second: -torch.dist(first, second, 1),
}
# For a query and a document, each [tokens, width]. The first is the default.
OF_TOKENS: dict[str, Similarity] = {
    "maxsim": _max_sim,
    "meanmaxsim": lambda query, document: _max_sim(query, document) / max(len(query), 1),
}
