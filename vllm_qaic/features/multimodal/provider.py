"""Give the decoder what the encoder has made of a request's images or speech."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.features.multimodal import layout
from vllm_qaic.features.multimodal.encoder_runner import EncoderRunner
from vllm_qaic.graph import names
from vllm_qaic.graph.signature import CROSS_KEY, CROSS_VALUE, Signature
from vllm_qaic.runtime.batching.protocols import InputProvider
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import RequestRow

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class MultimodalProvider(InputProvider):
    """Adds the encoder's outputs to the decoder's rows.

    Images become inputs for each token. Speech becomes the slot's cross-attention keys and values.
    """

    def __init__(self, encoder: EncoderRunner, signature: Signature) -> None:
        self._encoder = encoder
        self._media = encoder.media
        self._signature = signature
        # By request, as `layout.rope_offsets` gives them.
        self._rope_offsets: dict[str, np.ndarray] = {}

    def update(self, scheduled: "SchedulerOutput", requests: Mapping[str, Request]) -> None:
        """Encode the images that this step needs."""
        for request_id in scheduled.finished_req_ids:
            self._rope_offsets.pop(request_id, None)
        features = {id_: requests[id_].features for id_ in scheduled.num_scheduled_tokens}
        self._encoder.update(scheduled, features)

    def fill(self, row: RequestRow) -> None:
        """Add the row's multimodal inputs. A request with no image keeps their fill values."""
        if self._media.is_encoder_decoder:
            if row.has_new_slot:
                row.transfers.append(self._cross_attention_state(row))
        elif row.request.features:
            in_prompt = row.start < len(row.request.prompt)
            if in_prompt and names.LOOKAHEAD in self._media.token_inputs:
                self._add_lookahead(row)
            if names.ROPE_OFFSETS in self._media.token_inputs:
                self._add_rope_offsets(row)
            if in_prompt:
                self._add_embeddings(row)

    def _cross_attention_state(self, row: RequestRow) -> Transfer:
        arrays = {}
        for index, vectors in enumerate(self._encoder.vectors(row.request.features[0])):
            layer, is_value = divmod(index, 2)
            name = (CROSS_VALUE if is_value else CROSS_KEY).name(layer)
            (heads, length, width), dtype = self._signature.states[name].slice_of()
            # A view where that will do: copying costs a tenth as much as encoding.
            array = vectors.reshape(length, heads, -1).swapaxes(0, 1).astype(dtype, copy=False)
            spare = width - array.shape[2]
            arrays[name] = np.pad(array, [(0, 0), (0, 0), (0, spare)]) if spare else array
        return Transfer(row.slot, 0, arrays, upload=True)

    def _add_lookahead(self, row: RequestRow) -> None:
        """The tokens of a tile see one another, so a row that ends within one is lengthened."""
        request = row.request
        ahead = layout.lookahead(request.features, max(len(request.prompt), row.stop))
        row.tokens += request.tokens(row.stop, row.stop + int(ahead[row.stop - 1]))
        row.joins_next = ahead[row.start : row.stop]
        row.per_token[names.LOOKAHEAD] = row.joins_next[:, None]

    def _add_rope_offsets(self, row: RequestRow) -> None:
        request = row.request
        length = len(request.prompt)
        mrope = self._media.mrope
        assert mrope is not None
        if request.id not in self._rope_offsets:
            self._rope_offsets[request.id] = layout.rope_offsets(request.features, length, mrope)
        positions = np.arange(row.start, row.stop)
        offsets = self._rope_offsets[request.id][positions.clip(max=length)]
        # After a slow video, a draft beyond the request's last token could pass the RoPE tables.
        room = (mrope.positions - 1 - positions).clip(min=0)
        row.per_token[names.ROPE_OFFSETS] = np.minimum(offsets, room[:, None])

    def _add_embeddings(self, row: RequestRow) -> None:
        count = len(row.tokens)
        embeds = np.zeros((count, self._media.token_inputs[names.IMAGE_EMBEDS]), np.float32)
        is_image = np.zeros((count, 1), np.int64)
        for feature in row.request.features:
            offsets = layout.embed_positions(feature) - row.start
            inside = (offsets >= 0) & (offsets < count)
            if inside.any():
                embeds[offsets[inside]] = self._encoder.vectors(feature)[inside]
                is_image[offsets[inside]] = 1
        row.per_token |= {names.IMAGE_EMBEDS: embeds, names.IS_IMAGE: is_image}
