"""Read what vLLM's frontend has put into a request, in the frontend or in the worker."""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.multimodal.inputs import MultiModalFeatureSpec

# The key in extra_args under which the frontend names a checked adapter. No caller may set it.
ADAPTER_ARGUMENT = "qaic_adapter"


def adapter_of(params: "SamplingParams") -> str | None:
    """The request's LoRA adapter, as the validator named it, or None for the base model."""
    return (params.extra_args or {}).get(ADAPTER_ARGUMENT)


def item_of(feature: "MultiModalFeatureSpec") -> dict[str, torch.Tensor]:
    """The tensors that vLLM's processor made of one image, video or clip, by name."""
    data = feature.data.get_data() if feature.data else {}
    # A video's timestamps are a list.
    return {name: torch.as_tensor(value) for name, value in data.items()}
