"""Give the program the vectors of a prompt that came as embeddings."""

import numpy as np

from vllm_qaic.graph import names
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.runtime.batching.protocols import InputProvider
from vllm_qaic.runtime.batching.row import RequestRow


class PromptEmbedsProvider(InputProvider):
    """Puts a request's prompt embeddings in place of its tokens, as an image's vectors are."""

    def __init__(self, spec: ProgramSpec) -> None:
        # The input may be wider than an embedding, for an image's deeper features.
        embeds = spec.input(names.IMAGE_EMBEDS)
        assert embeds is not None
        self._width = embeds.width

    def fill(self, row: RequestRow) -> None:
        """Add the vectors of the row's part of the prompt."""
        request = row.request
        if request.embeds is None or row.start >= len(request.prompt):
            return
        indices = np.flatnonzero(request.is_embedded[row.start : row.stop])
        embeds = np.zeros((len(row.tokens), self._width), np.float32)
        embeds[indices, : request.embeds.shape[1]] = request.embeds[row.start + indices]
        flags = np.zeros((len(row.tokens), 1), np.int64)
        flags[indices] = 1
        row.per_token |= {names.IMAGE_EMBEDS: embeds, names.IS_IMAGE: flags}
