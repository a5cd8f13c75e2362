"""Keep a block draft from choosing vLLM's second GPU runner, which the plugin never uses."""

from types import ModuleType
from typing import TYPE_CHECKING

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import engines_with

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_CHOICE = "VllmConfig.use_v2_model_runner"


def _has_block_draft(config: "VllmConfig") -> bool:
    return getattr(config.speculative_config, "method", None) in ("dflash", "dspark")


def _build(configs: ModuleType) -> dict[str, object]:
    stock = configs.VllmConfig.use_v2_model_runner.fget
    return {_CHOICE: property(lambda config: not _has_block_draft(config) and stock(config))}


PATCH = Patch(
    name="patch_block_drafts",
    module="vllm.config.vllm",
    targets={_CHOICE: None},
    why="DSpark, and DFlash with sliding layers, make vLLM demand Triton for a GPU runner",
    remove_when="a platform with its own runner is spared that check",
    build=_build,
    used_by=engines_with("DFlash or DSpark", _has_block_draft),
)
