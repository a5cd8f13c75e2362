"""Custom logits processors, written for vLLM's `LogitsProcessor` interface.

The sampler takes one row at a time. So each running request borrows instances of its own, which
see a batch of one, and a processor that fails can harm no other request.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from vllm_qaic.compat import batch_update
from vllm_qaic.errors import ConfigError, QaicError, explain
from vllm_qaic.sampling.kernel import Floats

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")


class ProcessorError(QaicError):
    """A custom logits processor has failed, which ends its request."""


@contextlib.contextmanager
def _blaming(kind: type) -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except Exception as error:  # The code is the user's, and may raise anything.
        logger.exception("The logits processor %s failed.", kind.__name__)
        message = f"The logits processor {kind.__name__} failed: {explain(error)}"
        raise ProcessorError(message) from error


class Processors:
    """One instance of each class, for one request at a time."""

    def __init__(self, classes: Sequence[type], vllm_config: "VllmConfig") -> None:
        # Those that can change the likeliest token, and those that cannot.
        self.early: list[Any] = []
        self.late: list[Any] = []
        for kind in classes:
            with _blaming(kind):
                processor = kind(vllm_config, torch.device("cpu"), False)
                (self.late if processor.is_argmax_invariant() else self.early).append(processor)

    def update(self, change: object) -> None:
        """Tell each how its batch has changed. None says that it has not."""
        for processor in (*self.late, *self.early):
            with _blaming(type(processor)):
                processor.update_state(change)


class ProcessorPool:
    """Makes instances as requests need them, and keeps those that come back."""

    def __init__(self, classes: Sequence[type], vllm_config: "VllmConfig") -> None:
        """Raises a ConfigError if a class cannot be made."""
        self._classes = classes
        self._vllm_config = vllm_config
        try:
            self._idle = [Processors(classes, vllm_config)]
        except ProcessorError as error:
            raise ConfigError(f"logits_processors cannot be used. {error}") from error

    def take(self) -> Processors:
        """Instances that have no request."""
        return self._idle.pop() if self._idle else Processors(self._classes, self._vllm_config)

    def give_back(self, processors: Processors) -> None:
        """Remove their request. If they fail at that, they are not used again."""
        with contextlib.suppress(ProcessorError):
            processors.update(batch_update(size=0, removed=[0], added=[]))
            self._idle.append(processors)


class CustomRule:
    """Applies the custom processors to one request. Its methods may raise a ProcessorError."""

    def __init__(
        self, pool: ProcessorPool, params: "SamplingParams", prompt_token_ids: list[int] | None
    ) -> None:
        self._pool = pool
        self._params = params
        self._prompt = prompt_token_ids
        self._processors: Processors | None = None

    @property
    def has_late(self) -> bool:
        """Whether `apply_late` has anything to do. It is known once `apply` has run."""
        return bool(self._processors and self._processors.late)

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Start a step, and apply the processors that can change the likeliest token."""
        change = None
        if self._processors is None:
            self._processors = self._pool.take()
            # The processors keep this very list, and so see it grow.
            added = (0, self._params, self._prompt, output_token_ids)
            change = batch_update(size=1, removed=[], added=[added])
        self._processors.update(change)
        _process(self._processors.early, row)

    def apply_late(self, row: Floats) -> None:
        """Apply the others, which vLLM does after the temperature and min-p."""
        if self._processors:
            _process(self._processors.late, row)

    def close(self, failed: bool = False) -> None:
        """Give the instances back, unless a failure has left their state in doubt."""
        if self._processors and not failed:
            self._pool.give_back(self._processors)
        self._processors = None


def _process(processors: Sequence[Any], row: Floats) -> None:
    for processor in processors:
        with _blaming(type(processor)):
            result = processor.apply(torch.from_numpy(row)[None])
            if not isinstance(result, torch.Tensor) or result.shape != (1, len(row)):
                raise TypeError(f"apply must return a tensor of the shape [1, {len(row)}]")
            row[:] = result[0].detach().float().numpy()
