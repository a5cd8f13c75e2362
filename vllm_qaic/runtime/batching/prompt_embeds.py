"""Give the program the vectors of a prompt that came as embeddings."""

import numpy as np

from vllm_qaic.graph import names
from vllm_qaic.runtime.batching.protocols import InputProvider
from vllm_qaic.runtime.batching.row import RequestRow


class PromptEmbedsProvider(InputProvider):
    """Puts a request's prompt embeddings in place of its tokens, as an image's vectors are."""

    def __init__(self, width: int) -> None:
        """`width` is the program's. It may hold further vectors, for an image's deeper features."""
        self._width = width

    def fill(self, row: RequestRow) -> None:
        """Add the vectors of the row's part of the prompt."""
        request = row.request
        if request.embeds is None or row.start >= len(request.prompt):
            return
        places = np.flatnonzero(request.is_embedded[row.start : row.stop])
        embeds = np.zeros((len(row.tokens), self._width), np.float32)
        embeds[places, : request.embeds.shape[1]] = request.embeds[row.start + places]
        flags = np.zeros((len(row.tokens), 1), np.int64)
        flags[places] = 1
        row.per_token |= {names.IMAGE_EMBEDS: embeds, names.IS_IMAGE: flags}
