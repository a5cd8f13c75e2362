"""Run the encoder for the requests that need it, and give the decoder what it made."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vllm_qaic.backends.protocol import Encoder, Tensor, Transfer
from vllm_qaic.batching.request import Request
from vllm_qaic.batching.timeline import Timeline
from vllm_qaic.graph import names
from vllm_qaic.media import layout
from vllm_qaic.multimodal.batchers import item_of
from vllm_qaic.multimodal.plan import MediaPlan

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class Media:
    """vLLM's scheduler keeps the account of the encoder's cache, and this holds the vectors."""

    def __init__(self, plan: MediaPlan, encoder: Encoder | None, timeline: Timeline) -> None:
        self._plan, self._encoder, self._timeline = plan, encoder, timeline
        self._cache: dict[str, np.ndarray] = {}
        self.encoded = 0

    def update(self, step: "SchedulerOutput", features: Mapping[str, Sequence[Any]]) -> None:
        """`features` are those of each request that is scheduled."""
        for identifier in step.free_encoder_mm_hashes:
            self._cache.pop(identifier, None)
        if self._plan.hears:
            return  # A clip is encoded as its request takes a slot, and is not kept.
        for request_id, indices in step.scheduled_encoder_inputs.items():
            for feature in (features[request_id][index] for index in indices):
                self._cache[feature.identifier] = self.vectors(feature)

    def forget(self) -> None:
        self._cache.clear()

    def vectors(self, feature: Any) -> np.ndarray:
        if feature.identifier in self._cache:
            return self._cache[feature.identifier]
        item = item_of(feature)
        if names.IMAGE_EMBEDS in item:
            return item[names.IMAGE_EMBEDS].float().flatten(0, -2).numpy()
        assert self._encoder is not None
        self.encoded += 1
        with self._timeline.span("device", "encode"):
            return self._plan.tower.encode(item, self._encoder)

    def arrival(
        self, request: Request, slot: int, retained: Mapping[str, Tensor]
    ) -> list[Transfer]:
        """Speech reaches the decoder as the keys and values of its cross-attention."""
        if not self._plan.hears:
            return []
        arrays = {}
        for index, rows in enumerate(self.vectors(request.features[0])):
            name = names.cross_names(index // 2)[index % 2]
            (_, heads, length, width), dtype = retained[name]
            # A view where that will do: copying costs a tenth as much as encoding.
            arrays[name] = rows.reshape(length, heads, -1).swapaxes(0, 1).astype(dtype, copy=False)
            if spare := width - arrays[name].shape[2]:
                arrays[name] = np.pad(arrays[name], [(0, 0), (0, 0), (0, spare)])
        return [Transfer(slot, 0, arrays, upload=True)]

    def whole_stop(self, request: Request, stop: int) -> int:
        """Where a row must end, so that no token lacks the later ones that it sees."""
        if names.LOOKAHEAD not in self._plan.token_inputs or stop >= len(request.prompt):
            return stop
        return stop + int(layout.lookahead(request.features, len(request.prompt))[stop - 1])

    def token_inputs(self, request: Request, start: int, stop: int) -> dict[str, np.ndarray]:
        wanted, length, inputs = self._plan.token_inputs, len(request.prompt), {}
        if not (wanted and request.features):
            return {}
        if names.ROPE_OFFSETS in wanted:
            if request.rope_offsets is None:
                merge = self._plan.merge
                request.rope_offsets = layout.rope_offsets(request.features, length, merge)
            rows = np.arange(start, stop).clip(max=length)
            inputs[names.ROPE_OFFSETS] = request.rope_offsets[rows]
        if start >= length:
            return inputs
        if names.LOOKAHEAD in wanted:
            ahead = layout.lookahead(request.features, max(length, stop))
            inputs[names.LOOKAHEAD] = ahead[start:stop, None]
        embeds = np.zeros((stop - start, wanted[names.IMAGE_EMBEDS]), np.float32)
        is_image = np.zeros((stop - start, 1), np.int64)
        for feature in request.features:
            places = layout.embed_places(feature) - start
            if (inside := (places >= 0) & (places < stop - start)).any():
                embeds[places[inside]], is_image[places[inside]] = self.vectors(feature)[inside], 1
        return inputs | {names.IMAGE_EMBEDS: embeds, names.IS_IMAGE: is_image}
