"""What speculative decoding asks of each method of drafting."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from vllm_qaic.backends.protocol import Device
from vllm_qaic.features.spec_decode.costs import RunCosts
from vllm_qaic.graph.shape import Shape
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import RequestRow
from vllm_qaic.runtime.sampling.kernel import Floats

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")

# Chooses a draft token, given its request, its index among the drafts, and the logits.
DraftChooser = Callable[[Request, int, Floats], int]


class DraftProgram(NamedTuple):
    """The loaded program of a method that has one."""

    device: Device
    cheapest_first: Mapping[Shape, float]
    choose: DraftChooser


class Parts(NamedTuple):
    """What a method's `start` makes its proposer from."""

    vllm_config: "VllmConfig"
    target: Device
    draft: DraftProgram | None


@functools.cache
def report_overflow() -> None:
    """Say once that the program which drafts has overflowed. No answer depends on it."""
    logger.error(
        "A value overflowed in the draft's program, so some steps go without drafts. Serve with "
        "VLLM_QAIC_BACKEND=reference and VLLM_QAIC_REFERENCE_FP16=1 to list the values that fp16 "
        "cannot hold, and name that list in the key node_precision_info."
    )


class Proposer:
    """Drafts the next tokens of requests, which the model then verifies in one run."""

    # The device that the runner must use in place of the target's, if any.
    target: Device | None = None
    # What its runs cost, if they are not those of an ordinary decoder.
    costs: RunCosts | None = None

    def propose(self, requests: Sequence[Request], limits: Sequence[int]) -> list[list[int]]:
        """Each request's draft tokens: at most its limit of them, and perhaps none."""
        raise NotImplementedError

    def observe(self, rows: Sequence[RequestRow]) -> None:
        """Take note of a step that has been sampled, prefill included."""

    def backlog(self, request: Request) -> int:
        """How many tokens it must prefill before it can draft for a request."""
        return 0

    def forget(self, request_id: str) -> None:
        """Take note that a request has ended."""
