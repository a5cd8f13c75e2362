"""How vLLM's releases differ. No other module knows.

Each function asks the installed vLLM what it has. Only the warning reads a version number.
"""

import dataclasses
import functools
import importlib
import inspect
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import msgspec
import torch
import vllm
from packaging.version import InvalidVersion, Version
from pydantic.dataclasses import rebuild_dataclass
from vllm.config import cache
from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE
from vllm.v1 import kv_cache_interface
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.outputs import ModelRunnerOutput

from vllm_qaic.errors import ConfigError, PatchError

if TYPE_CHECKING:
    from vllm import PoolingParams
    from vllm.config import KVTransferConfig, ModelConfig, VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.block_table import BlockTable

logger = logging.getLogger(f"vllm.{__name__}")

NEWEST_TESTED = "0.36.0"

TOKEN_TYPES = "compressed_token_type_ids"

_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(ModelRunnerOutput)}


@functools.cache
def warn_if_untested() -> None:
    """Warn, once in a process, of a minor release that is newer than any that was tested."""
    try:
        tested = Version(vllm.__version__).release[:2] <= Version(NEWEST_TESTED).release[:2]
    except InvalidVersion:  # A source tree that was never built calls itself "dev".
        tested = False
    if not tested:
        logger.warning(
            "vllm-qaic has not been tested with vLLM %s. If it fails, install vllm==%s.",
            vllm.__version__,
            NEWEST_TESTED,
        )


def import_if_present(name: str) -> ModuleType | None:
    """Import a module, or give None if the installed vLLM has none of that name."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # The module is there, and one of its own imports is broken.


def new_block_table(block_size: int, max_blocks: int) -> "BlockTable | None":
    """A BlockTable with one row, on the host. None in later releases, which lack the class."""
    module = import_if_present("vllm.v1.worker.block_table")
    if module is None:
        return None
    can_split = "kernel_block_size" in inspect.signature(module.BlockTable).parameters
    return module.BlockTable(
        block_size=block_size,
        max_num_reqs=1,
        max_num_blocks_per_req=max_blocks,
        max_num_batched_tokens=max_blocks * block_size,
        pin_memory=False,
        device=torch.device("cpu"),
        cp_kv_cache_interleave_size=1,
        **({"kernel_block_size": block_size} if can_split else {}),
    )


def find_rejection_sample() -> Callable[..., torch.Tensor] | None:
    """vLLM's `rejection_sample`. None in later releases, which lack it."""
    module = import_if_present("vllm.v1.sample.rejection_sampler")
    return module.rejection_sample if module else None


def custom_logits_processors(given: Sequence[str | type] | None) -> list[type]:
    """The classes that `logits_processors` names, and those that packages offer by entry point."""
    if module := import_if_present("vllm.v1.sample.logits_processor"):
        load = module._load_custom_logitsprocs
    else:
        module = importlib.import_module("vllm.v1.worker.gpu.sample.logits_processor.loader")
        load = module._load_v2_logitsprocs
    try:
        return load(given)
    except (ValueError, RuntimeError, AttributeError) as error:
        raise ConfigError(
            f"logits_processors cannot be loaded: {error.__cause__ or error}. Give each as "
            "`module:Class`, where the class is a LogitsProcessor."
        ) from error


def require_error_list(scheduler_module: ModuleType) -> None:
    """Raise unless `finish_with_error` can work. Its attribute exists only on an instance."""
    if "self.grammar_compile_error_reqs" not in inspect.getsource(scheduler_module):
        raise PatchError(
            "This vLLM's scheduler has no grammar_compile_error_reqs. Install a vLLM release that "
            "vllm-qaic supports."
        )


def finish_with_error(scheduler: "Scheduler", request_ids: Iterable[str]) -> None:
    """Make the scheduler's next `update_from_output` end these requests with "error"."""
    # It ends whichever are listed here: in a set, or in later releases in a dict.
    scheduler.grammar_compile_error_reqs.update(dict.fromkeys(request_ids))


def add_kv_cache_dtype(name: str, dtype: torch.dtype) -> None:
    """Make CacheConfig accept `name`, a format whose elements have the type `dtype`."""

    class Handler:
        """What `register_kv_cache_dtype` asks about a format."""

        def torch_dtype(self) -> torch.dtype:
            return dtype

        def quant_mode(self) -> "kv_cache_interface.KVQuantMode":
            return kv_cache_interface.KVQuantMode.CUSTOM

    if hasattr(cache, "register_kv_cache_dtype"):
        cache.register_kv_cache_dtype(name)(type(name, (Handler,), {"name": name}))
    else:
        _widen_literal(cache.CacheConfig, name)
        STR_DTYPE_TO_TORCH_DTYPE[name] = dtype


def _widen_literal(cache_config: type[cache.CacheConfig], name: str) -> None:
    # In place: a subclass would have to be rebound in every module that has imported the class.
    field = cache_config.__dataclass_fields__["cache_dtype"]
    if get_origin(field.type) is not Literal:
        raise PatchError(
            f"To add {name}, CacheConfig.cache_dtype must be a Literal, but this vLLM has "
            f"{field.type}. Install a vLLM release that vllm-qaic supports."
        )
    widened: Any = Literal[(*get_args(field.type), name)]
    field.type = widened
    cache_config.__annotations__["cache_dtype"] = widened
    cache_config.__pydantic_fields__["cache_dtype"].annotation = widened
    rebuild_dataclass(cache_config, force=True)


def kernel_references(module: ModuleType, name: str) -> list[str]:
    """The dotted names by which `module` launches a Triton kernel: its own, and a dispatcher's."""
    kernel = getattr(module, name)
    held = [
        f"{holder}.kernel"
        for holder, value in vars(module).items()
        if getattr(value, "__dict__", {}).get("kernel") is kernel
    ]
    return [name, *held]


class _ListPromptRequest(EngineCoreRequest):
    """An EngineCoreRequest whose prompt is declared as a list in every release."""

    prompt_token_ids: list[int] | None


def decodable_request(request: EngineCoreRequest) -> EngineCoreRequest:
    """Copy a request, so that it can be encoded and then decoded as its own type.

    Later releases declare the prompt an array, and leave it a list until the moment of sending.
    """
    return _ListPromptRequest(*msgspec.structs.astuple(request))


def full_attention_spec(**shape: object) -> kv_cache_interface.AttentionSpec:
    """The KV cache spec of a layer that attends to every earlier token."""
    if hasattr(kv_cache_interface, "FullAttentionSpec"):
        return kv_cache_interface.FullAttentionSpec(**shape)
    return kv_cache_interface.AttentionSpec(**shape)


def new_scheduler(config: "VllmConfig", blocks: int) -> "Scheduler":
    """The config's scheduler, with so many KV blocks and no engine around it."""
    from vllm.v1.core import single_type_kv_cache_manager
    from vllm.v1.structured_output import StructuredOutputManager

    block_size = config.cache_config.block_size
    spec = full_attention_spec(
        block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float16
    )
    if hasattr(kv_cache_interface, "KVCacheGroupSpec"):
        single_type_kv_cache_manager.register_all_kvcache_specs(config)
        groups = [kv_cache_interface.KVCacheGroupSpec(["layers"], spec)]
    else:
        from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups

        layer = single_type_kv_cache_manager.FullAttentionManager.layer_config(spec)
        groups = get_global_kv_cache_groups(config, [{"layers": layer}])
    config.cache_config.num_gpu_blocks = blocks
    cache = kv_cache_interface.KVCacheConfig(blocks, [], groups)
    kind = config.scheduler_config.get_scheduler_cls()
    return kind(config, cache, StructuredOutputManager(config), block_size)


class KVCacheConfigMixin:
    """Derives from a worker's `get_kv_cache_spec` the methods that later releases call instead."""

    def get_kv_cache_spec(self) -> dict[str, kv_cache_interface.AttentionSpec]:
        """The shape of one KV block, by layer name."""
        raise NotImplementedError

    def get_kv_cache_layer_configs(self) -> dict[str, object]:
        """The same specs, as layer configs."""
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        specs = self.get_kv_cache_spec()
        return {name: FullAttentionManager.layer_config(spec) for name, spec in specs.items()}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """Every layout, since the worker allocates no tensors for vLLM's blocks."""
        from vllm.v1.kv_cache_layout import KVCacheLayout

        return [layout.name for layout in KVCacheLayout]


class AsyncOutputMixin:
    """Adds to an asynchronous output the method that later releases call if it fails."""

    def get_kv_connector_output(self) -> None:
        """The connector has no transfers to report."""


class RunnerOutput(ModelRunnerOutput):
    """vLLM's output of a step, with the requests that the worker could not serve."""

    # The reasons, by request id. `patch_failed_requests` ends those requests.
    errors: Mapping[str, str] = MappingProxyType({})


def runner_output(req_ids: list[str], **fields: object) -> RunnerOutput:
    """A step's output, whose rows are in the order of `req_ids`."""
    if "req_id_to_index" in _OUTPUT_FIELDS:
        fields["req_id_to_index"] = {request_id: row for row, request_id in enumerate(req_ids)}
    return RunnerOutput(req_ids=req_ids, **fields)


def report_unused_drafts(step: "SchedulerOutput", unused: Mapping[str, int]) -> None:
    """Keep room for drafts that stayed empty out of the metrics, as earlier releases have it."""
    if hasattr(step, "num_invalid_spec_tokens"):
        step.num_invalid_spec_tokens = {**(step.num_invalid_spec_tokens or {}), **unused}


def report_drafts(output: RunnerOutput, counts: list[int]) -> None:
    """Give the metrics how many drafts each row really had, as later releases have it."""
    if "num_drafted_tokens_per_req" in _OUTPUT_FIELDS:
        output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = counts


def mask_starts(counts: Sequence[int], total: int) -> Sequence[int]:
    """Where each request's grammar masks start, given how many each has and their `total`.

    Earlier releases leave no gaps. Later ones give every request room for all possible drafts.
    """
    if sum(counts) == total:
        return list(itertools.accumulate(counts[:-1], initial=0))
    return range(0, total, total // len(counts))


def admission_limit(scheduler: "Scheduler") -> str:
    """The name of the scheduler's attribute that limits how many requests it admits."""
    later = "max_num_active_reqs"
    return later if hasattr(scheduler, later) else "max_num_running_reqs"


def second_text(params: "PoolingParams") -> slice:
    """Which tokens of a scored pair have type 1. Earlier releases give only where they start."""
    given = (params.extra_kwargs or {}).get(TOKEN_TYPES, (0, 0))
    return slice(given, None) if isinstance(given, int) else slice(*given)


def process_dummy_item(model: "ModelConfig", modality: str) -> None:
    """Send one made-up image or video through vLLM's processor for a model."""
    from vllm.multimodal import MULTIMODAL_REGISTRY

    if hasattr(MULTIMODAL_REGISTRY, "get_dummy_mm_inputs"):
        MULTIMODAL_REGISTRY.get_dummy_mm_inputs(model, mm_counts={modality: 1})
    else:
        MULTIMODAL_REGISTRY.create_processor(model).get_dummy_mm_inputs({modality: 1})


def older_transfer_fields(config: "KVTransferConfig") -> dict[str, Any]:
    """The fields that only earlier releases have in KVTransferConfig, or else their defaults."""
    defaults = dict(kv_buffer_size=1e9, kv_ip="127.0.0.1", kv_rank=None, kv_parallel_size=1)
    return {name: getattr(config, name, default) for name, default in defaults.items()}


def resumed_token_ids(step: "SchedulerOutput") -> dict[str, Sequence[int]]:
    """The scheduler's own prompt and output tokens, for each request that resumes in this step.

    Each may be the very buffer that the scheduler appends to: copy what you keep.
    """
    cached = step.scheduled_cached_reqs
    # These also come for a request that only sat out a step, and may then lag behind the worker.
    offered = getattr(cached, "all_token_ids", {})
    tokens = {key: ids for key, ids in offered.items() if key in cached.resumed_req_ids}
    # In this form nothing marks a resumed request, so those that start are listed too.
    for data in step.scheduled_new_reqs:
        if data.prefill_token_ids is not None:
            tokens[data.req_id] = data.prefill_token_ids
    return tokens
