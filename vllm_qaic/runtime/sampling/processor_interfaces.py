"""Drive custom logits processors through either of vLLM's two `LogitsProcessor` interfaces."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from vllm_qaic.errors import RequestError, explain
from vllm_qaic.runtime.sampling.kernel import Floats

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")

_CPU = torch.device("cpu")


class NewRequest(NamedTuple):
    """What a processor is told of a request."""

    params: "SamplingParams"
    # None if the prompt came as embeddings alone.
    prompt_token_ids: list[int] | None
    prompt_len: int


class Processors:
    """One instance of each class, for one request at a time. A failure is a RequestError."""

    # Where vLLM applies them.
    after_penalties: bool
    # Those that cannot change the likeliest token, if the interface tells them apart.
    late: Sequence[Any] = ()
    _has_failed = False

    def add_request(self, request: NewRequest, output: list[int]) -> None:
        """Start a request. `output` is the list of its tokens, which grows."""
        raise NotImplementedError

    def apply(self, row: Floats) -> None:
        """Start a step, and apply all but the late processors to the row."""
        raise NotImplementedError

    def apply_late(self, row: Floats) -> None:
        """Apply the late processors to the row."""
        self._process(self.late, row)

    def remove_request(self) -> bool:
        """End the request. False if these instances have ever failed."""
        return not self._has_failed

    def _process(self, processors: Sequence[Any], row: Floats, *more: object) -> None:
        for processor in processors:
            with self._blaming(type(processor)):
                result = processor.apply(torch.from_numpy(row)[None], *more)
                if not isinstance(result, torch.Tensor) or result.shape != (1, len(row)):
                    raise TypeError(f"apply must return a tensor of the shape [1, {len(row)}]")
                row[:] = result[0].detach().float().numpy()
                if np.isnan(row.max()):
                    raise ValueError("apply returned NaN")

    @contextlib.contextmanager
    def _blaming(self, kind: type) -> Iterator[None]:
        try:
            with torch.inference_mode():
                yield
        except Exception as error:  # The code is the user's, and may raise anything.
            self._has_failed = True
            logger.exception("The logits processor %s failed.", kind.__name__)
            message = f"The logits processor {kind.__name__} failed: {explain(error)}"
            raise RequestError(message) from error


class V1Processors(Processors):
    """Those of `vllm.v1.sample.logits_processor`, which are told how their batch changes."""

    after_penalties = False

    def __init__(self, classes: Sequence[type], vllm_config: "VllmConfig") -> None:
        self._early: list[Any] = []
        self.late: list[Any] = []
        self._added: list[tuple] = []
        for kind in classes:
            with self._blaming(kind):
                processor = kind(vllm_config, _CPU, False)
                (self.late if processor.is_argmax_invariant() else self._early).append(processor)

    def add_request(self, request: NewRequest, output: list[int]) -> None:
        """Note the request for the next update. The processors keep `output`, and see it grow."""
        self._added = [(0, request.params, request.prompt_token_ids, output)]

    def apply(self, row: Floats) -> None:
        """Update each processor's state, and apply those that can change the likeliest token."""
        self._update(added=self._added, removed=[])
        self._added = []
        self._process(self._early, row)

    def remove_request(self) -> bool:
        """Tell the processors that their batch is empty."""
        if not self._has_failed:
            # The request is over, and the failure has been logged.
            with contextlib.suppress(RequestError):
                self._update(added=[], removed=[0])
        return super().remove_request()

    def _update(self, added: list[tuple], removed: list[int]) -> None:
        from vllm.v1.sample.logits_processor import BatchUpdate

        change = None
        if added or removed:
            change = BatchUpdate(batch_size=len(added), removed=removed, added=added, moved=[])
        for processor in (*self.late, *self._early):
            with self._blaming(type(processor)):
                processor.update_state(change)


class V2Processors(Processors):
    """Those of `vllm.v1.worker.gpu.sample.logits_processor`, which read the tokens by slot."""

    after_penalties = True

    def __init__(self, classes: Sequence[type], vllm_config: "VllmConfig") -> None:
        from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcRequestState

        model = vllm_config.model_config
        self._state = LogitsProcRequestState(
            device=_CPU,
            max_num_reqs=1,
            vocab_size=model.get_vocab_size(),
            all_token_ids=_buffer(1, model.max_model_len),
            prompt_len=_buffer(1),
            prefill_len=_buffer(1),
            total_len=_buffer(1),
        )
        self._all: list[Any] = []
        for kind in classes:
            with self._blaming(kind):
                self._all.append(kind(vllm_config, self._state))

    def add_request(self, request: NewRequest, output: list[int]) -> None:
        """Fill slot 0 with the request's tokens, and ask which processors apply to it."""
        state = self._state
        tokens = [*(request.prompt_token_ids or [0] * request.prompt_len), *output]
        state.all_token_ids.np[0, : len(tokens)] = tokens
        state.prompt_len.np[0] = request.prompt_len
        state.prefill_len.np[0] = len(tokens)
        state.total_len.np[0] = len(tokens)
        self._output = output
        self._applying = []
        for processor in self._all:
            with self._blaming(type(processor)):
                if processor.add_request(0, request.params):
                    self._applying.append(processor)
                processor.apply_staged_writes()

    def apply(self, row: Floats) -> None:
        """Commit the tokens drawn since the last step, accepted drafts too, and process the row."""
        from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

        state = self._state
        known = int(state.total_len.np[0])
        drawn = self._output[known - state.prompt_len.np[0] :]
        total = known + len(drawn)
        state.all_token_ids.np[0, known:total] = drawn
        state.total_len.np[0] = total
        context = LogitsContext(
            expanded_idx_mapping=torch.zeros(1, dtype=torch.int32),
            idx_mapping=torch.zeros(1, dtype=torch.int32),
            idx_mapping_np=np.zeros(1, np.int32),
            expanded_local_pos=torch.zeros(1, dtype=torch.int32),
            input_ids=state.all_token_ids.gpu[0, total - 1 : total].clone(),
            pos=torch.tensor([total - 1]),
            seq_lens_upper_bound_np=np.array([total], np.int32),
        )
        self._process(self._applying, row, context)


def _buffer(*shape: int) -> torch.Tensor:
    """A buffer of int32. vLLM's CPU runner has plain tensors, and its GPU runner `gpu` and `np`."""
    tensor = torch.zeros(shape, dtype=torch.int32)
    tensor.gpu = tensor[...]
    tensor.np = tensor.numpy()
    return tensor


def make_processors(classes: Sequence[type], vllm_config: "VllmConfig") -> Processors:
    """Instances of the classes, which vLLM has found to have its interface."""
    interface = V1Processors if hasattr(classes[0], "update_state") else V2Processors
    return interface(classes, vllm_config)
