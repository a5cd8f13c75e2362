"""Disaggregated serving's share of an engine's plan, and the keys of its entries."""

import hashlib
import json
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_qaic.compat import older_transfer_fields
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.export.checkpoint import describe_config
from vllm_qaic.frontend.requests import ADAPTER_ARGUMENT
from vllm_qaic.kv_transfer.settings import HandoffSettings, read_settings
from vllm_qaic.models.architectures import table_positions
from vllm_qaic.multimodal.batchers import item_of
from vllm_qaic.planner.decoders import DecoderPlan
from vllm_qaic.planner.programs import find_checkpoint
from vllm_qaic.program.description import describe
from vllm_qaic.store import MANIFEST, default_store, hash_json

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def plan_handoff(vllm_config: "VllmConfig", plan: DecoderPlan) -> HandoffSettings | None:
    given, prefill_only = vllm_config.kv_transfer_config, plan.config.prefill_only
    if given is None or given.kv_connector is None:
        return None
    settings = read_settings(given, older_transfer_fields(given))
    if prefill_only is not None and (settings.consumes if prefill_only else not settings.consumes):
        raise ConfigError(f"prefill_only={prefill_only} does not suit kv_role={given.kv_role!r}.")
    if not plan.can_transfer or vllm_config.model_config.is_encoder_decoder:
        raise UnsupportedError(
            "kv_transfer_config needs SDK 1.22 or newer, a program with no ring caches, and a "
            "model other than Whisper."
        )
    return settings


def engine_key(vllm_config: "VllmConfig") -> str:
    """Alike for two engines, on any hosts, only if one can go on from the other's state."""
    model, plan = vllm_config.model_config, vllm_config.qaic_plan
    if plan.config.qpc_path:
        # A program from the vendor's tools does not say, so the model's name must do.
        weights = describe(plan.config.qpc_path, plan.backend).weights or model.model
    else:
        weights = find_checkpoint(vllm_config, model).digests(default_store())
    formats = [plan.backend.name, plan.spec.mxfp6, plan.spec.mxint8_kv]
    if plan.spec.mxfp6 and plan.backend.name != "card" and weights != model.model:
        # An engine that rounds by OCP's rule has other weights, and its key lacks this.
        formats.append("card rule")
    positions = table_positions(model.hf_config, plan.spec.ctx_len)
    return hash_json([weights, describe_config(model.hf_config), formats, positions])


def request_key(engine: str, request: Any) -> str:
    """`request` is the scheduler's."""
    salt, adapter = request.cache_salt or "", None
    if snapshot := (request.sampling_params.extra_args or {}).get(ADAPTER_ARGUMENT):
        # The name of an adapter's copy holds on this host only.
        salt, manifest = salt.partition(":")[2], Path(snapshot) / MANIFEST
        files = json.loads(manifest.read_bytes())["files"] if Path(snapshot).is_absolute() else {}
        adapter = [file["sha256"] for file in files.values()] or request.lora_request.lora_name
    images = list(map(_content, request.mm_features))
    return hash_json([engine, salt, adapter, images, list(map(int, request.prompt_token_ids))])


def _content(feature: Any) -> object:
    """Its identifier would not do: with prefix caching off, that is only a count."""
    tensors = {
        name: [*tensor.shape, hashlib.sha256(tensor.float().contiguous().numpy()).hexdigest()]
        for name, tensor in item_of(feature).items()
    }
    # An image that vLLM has let go of must match no entry.
    return [feature.mm_position.offset, tensors or uuid.uuid4().hex]
