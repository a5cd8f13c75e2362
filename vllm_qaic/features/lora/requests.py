"""Check a request's adapter in the frontend."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING

from vllm.exceptions import VLLMValidationError

from vllm_qaic.errors import AdapterError
from vllm_qaic.features.lora.validator import AdapterValidator, BuiltInValidator
from vllm_qaic.runtime.batching.request_data import ADAPTER_ARGUMENT

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest


def validate_adapter(
    request: "EngineCoreRequest", validator: AdapterValidator | BuiltInValidator
) -> None:
    """Check a request's adapter, point the request at its snapshot, and salt its prefix cache."""
    if (lora := request.lora_request) is None:
        return
    try:
        adapter = validator.resolve(lora, reload=lora.load_inplace)
    except AdapterError as error:
        raise VLLMValidationError(str(error), parameter="lora_request") from None
    params = copy.copy(request.sampling_params)
    params.extra_args = (params.extra_args or {}) | {ADAPTER_ARGUMENT: adapter}
    request.sampling_params = params
    # vLLM's own hash of a block has only the adapter's name, which a new adapter may reuse.
    request.cache_salt = f"{Path(adapter).name}:{request.cache_salt or ''}"
