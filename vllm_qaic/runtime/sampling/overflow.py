"""Tell when a value has overflowed on the device, which shows as logits that are not finite."""

from vllm_qaic.graph.precision import LARGEST_FP16
from vllm_qaic.runtime.sampling.kernel import Floats

REMEDY = (
    "Run `vllm-qaic eval MODEL --text FILE --write-node-precision-info float32.yaml` on this "
    "input, or serve it with VLLM_QAIC_BACKEND=reference and VLLM_QAIC_REFERENCE_FP16=1. Either "
    "lists the values that fp16 cannot hold. Name that list in the key node_precision_info."
)
OVERFLOW = f"A value overflowed, so the model's output is NaN or infinite. {REMEDY}"


def has_overflowed(logits: Floats) -> bool:
    """Whether a row of logits has NaN or +inf, or nothing but -inf. A card may saturate instead."""
    return not -LARGEST_FP16 < logits.max() < LARGEST_FP16


def sampler_overflowed(token: int, logits: Floats) -> bool:
    """The same for a row that the device has sampled, of which the host may have only one logit.

    The device's sampler gives a negative token. That of a program from before 0.2.0 does not.
    """
    return token < 0 or not logits.max() < LARGEST_FP16
