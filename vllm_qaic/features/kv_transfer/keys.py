"""The keys under which two engines find the same entry."""

import hashlib
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.checkpoints.checkpoint import describe_config
from vllm_qaic.checkpoints.find import find_checkpoint
from vllm_qaic.features.refine.graph import Refine
from vllm_qaic.models.architectures import table_positions
from vllm_qaic.models.vision_types import WITH_IMAGES
from vllm_qaic.runtime.batching.request_data import adapter_of, item_of
from vllm_qaic.store import default_store, hash_json, recorded_digests

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.request import Request


def engine_key(vllm_config: "VllmConfig") -> str:
    """A hash that two engines share only if one can go on from the other's state."""
    model = vllm_config.model_config
    plan = vllm_config.qaic_plan
    spec = plan.spec
    if program := plan.main.precompiled:
        # A program from the vendor's tools does not say, so the model's name must do.
        weights = program.weights or model.model
    elif not plan.device.computes:
        weights = model.model
    else:
        weights = find_checkpoint(vllm_config, model).digests(default_store())
    formats = [plan.device.name, spec.formats.mxfp6, spec.formats.mxint8_kv]
    if spec.formats.mxfp6 and plan.device.name != "card" and weights != model.model:
        # An engine that rounds by OCP's rule has other weights, and its key lacks this.
        formats.append("card rule")
    if spec.find(Refine):
        formats.append("refined")
    positions = table_positions(model.hf_config, spec.ctx_len)
    config = describe_config(model.hf_config)
    # A text's state is the same whether or not the engine also takes images.
    config.pop(WITH_IMAGES, None)
    return hash_json([weights, config, formats, positions])


def request_key(engine: str, request: "Request") -> str:
    """The key of a request's entry: a hash of the engine's key, prompt, adapter and images."""
    salt = request.cache_salt or ""
    adapter = None
    if snapshot := adapter_of(request.sampling_params):
        # The name of an adapter's copy holds on this host only.
        salt = salt.partition(":")[2]
        is_built_in = not Path(snapshot).is_absolute()
        adapter = request.lora_request.lora_name if is_built_in else _digests(Path(snapshot))
    images = list(map(_content, request.mm_features))
    if request.prompt_embeds is not None:
        images.append(hashlib.sha256(request.prompt_embeds.numpy()).hexdigest())
    ids = () if request.prompt_token_ids is None else request.prompt_token_ids
    return hash_json([engine, salt, adapter, images, list(map(int, ids))])


def _digests(snapshot: Path) -> list[str]:
    """The SHA-256 of an adapter's matrices. With a damaged manifest, it must match no entry."""
    return recorded_digests(snapshot) or [uuid.uuid4().hex]


def _content(feature: "MultiModalFeatureSpec") -> object:
    """An image's offset and hashes. With prefix caching off, its identifier is only a count."""
    tensors = {
        name: [*tensor.shape, hashlib.sha256(tensor.float().contiguous().numpy()).hexdigest()]
        for name, tensor in item_of(feature).items()
    }
    # An image that vLLM has let go of must match no entry.
    return [feature.mm_position.offset, tensors or uuid.uuid4().hex]
