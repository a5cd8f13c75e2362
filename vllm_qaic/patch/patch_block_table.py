"""Slot mapping for vLLM's BlockTable, with no Triton."""

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import engines_with

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.block_table import BlockTable

_TARGET = "BlockTable.compute_slot_mapping"


def _build(block_table: ModuleType) -> dict[str, object]:
    def compute_slot_mapping(
        self: "BlockTable", num_reqs: int, query_start_loc: torch.Tensor, positions: torch.Tensor
    ) -> None:
        from vllm_qaic.runtime.kv_cache.slot_mapping import compute_slot_mapping

        rows = np.repeat(np.arange(num_reqs), np.diff(query_start_loc[: num_reqs + 1].numpy()))
        # `gpu` is vLLM's name for the committed copy, which is host memory here.
        indices = compute_slot_mapping(
            self.block_table.gpu.numpy(), rows, positions[: len(rows)].numpy(), self.block_size
        )
        mapping = self.slot_mapping.gpu.numpy()
        mapping[: len(indices)] = indices
        mapping[len(indices) :] = block_table.PAD_SLOT_ID

    return {_TARGET: compute_slot_mapping}


def _caches_prefixes(config: "VllmConfig") -> bool:
    return config.qaic_plan.settings.cache.prefix_caching


PATCH = Patch(
    name="patch_block_table",
    module="vllm.v1.worker.block_table",
    targets={_TARGET: "self num_reqs query_start_loc positions", "PAD_SLOT_ID": None},
    why="the prefix cache maps tokens to KV blocks with BlockTable, whose kernel needs Triton",
    remove_when="no supported vLLM has BlockTable (it went in 0.34.0)",
    build=_build,
    required=True,
    module_is_optional=True,
    used_by=engines_with("prefix caching", _caches_prefixes),
)
