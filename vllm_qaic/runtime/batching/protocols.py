"""The two ways in which a feature takes part in the runner's step."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from vllm_qaic.runtime.batching.row import RequestRow

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

    from vllm_qaic.runtime.batching.request import Request


class StateManager(Protocol):
    """Decides where on the device each request's state lives."""

    @property
    def taken(self) -> int:
        """How many slots are in use."""

    def place(self, row: RequestRow) -> None:
        """Give the row its slot, the position at which it starts, and the copies that it needs."""

    def release(self, slot: int) -> None:
        """Free a slot whose request has finished, or was preempted."""


class InputProvider:
    """Adds a feature's inputs and transfers to rows. The runner calls its methods in this order.

    Each does nothing by default.
    """

    def update(self, scheduled: "SchedulerOutput", requests: Mapping[str, "Request"]) -> None:
        """Take note of a new step. `requests` is up to date with it."""

    def waits_for_grammar(self, scheduled: "SchedulerOutput") -> bool:
        """Whether `fill` needs the step's grammar masks, which vLLM makes later."""
        return False

    def capacity(self, rows: Sequence[RequestRow]) -> int:
        """How many of the first rows can be queued together. At least one can."""
        return len(rows)

    def prepare(self, rows: Sequence[RequestRow]) -> None:
        """Do what rows that will be queued together need before they get their slots.

        To fail one row alone, set its request's `error`. The runner then leaves it out.
        """

    def fill(self, row: RequestRow) -> None:
        """Add to a row that has its slot and its tokens."""

    def finish(self, rows: Sequence[RequestRow]) -> None:
        """Take note that the device has done a step's rows, and their transfers."""

    def observe(self, rows: Sequence[RequestRow]) -> None:
        """Take note of the tokens that a step's rows have drawn."""
