"""Custom logits processors.

The sampler takes one row at a time. So each running request borrows instances of its own, which
see a batch of one, and a processor that fails can harm no other request.
"""

from collections.abc import Callable

from vllm_qaic.errors import ConfigError, RequestError
from vllm_qaic.runtime.sampling.kernel import Floats
from vllm_qaic.runtime.sampling.processor_interfaces import NewRequest, Processors


class ProcessorPool:
    """Makes instances as requests need them, and keeps those that come back."""

    def __init__(self, make: Callable[[], Processors]) -> None:
        """Raises a ConfigError if a class cannot be made."""
        self._make = make
        try:
            self._idle = [make()]
        except RequestError as error:
            raise ConfigError(f"logits_processors cannot be used. {error}") from error
        self.after_penalties = self._idle[0].after_penalties

    def take(self) -> Processors:
        """Instances that have no request."""
        return self._idle.pop() if self._idle else self._make()

    def give_back(self, processors: Processors) -> None:
        """Keep instances for another request, unless a failure has left their state in doubt."""
        if processors.remove_request():
            self._idle.append(processors)


class CustomRule:
    """Applies the custom processors to one request. Its methods may raise a RequestError."""

    def __init__(self, pool: ProcessorPool, request: NewRequest) -> None:
        self.after_penalties = pool.after_penalties
        self._pool = pool
        self._request = request
        self._processors: Processors | None = None

    @property
    def has_late(self) -> bool:
        """Whether `apply_late` has anything to do. It is known once `apply` has run."""
        return bool(self._processors and self._processors.late)

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Start a step, and apply the processors that come before the temperature."""
        if self._processors is None:
            self._processors = self._pool.take()
            self._processors.add_request(self._request, output_token_ids)
        self._processors.apply(row)

    def apply_late(self, row: Floats) -> None:
        """Apply the others, which vLLM does after the temperature and min-p."""
        if self._processors:
            self._processors.apply_late(row)

    def close(self) -> None:
        """Give the instances back."""
        if self._processors:
            self._pool.give_back(self._processors)
        self._processors = None
