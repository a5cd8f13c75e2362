"""Slot mapping for vLLM's BlockTable, with no Triton."""

from types import ModuleType
from typing import Any

import numpy as np
import torch

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.patch.base import Patch

_TARGET = "BlockTable.compute_slot_mapping"


def _build(block_table: ModuleType) -> dict[str, object]:
    def compute_slot_mapping(
        self: Any, num_reqs: int, query_start_loc: torch.Tensor, positions: torch.Tensor
    ) -> None:
        from vllm_qaic.kv_cache.slot_mapping import compute_slot_mapping

        if self.slot_mapping_mode is block_table.SlotMappingMode.NONE:
            return  # Recurrent state has no place for each token.
        if self.dcp_world_size > 1:
            raise UnsupportedError("decode_context_parallel_size is not supported: set it to 1.")
        rows = np.repeat(np.arange(num_reqs), np.diff(query_start_loc[: num_reqs + 1].numpy()))
        # `gpu` is vLLM's name for the committed copy, which is host memory here.
        places = compute_slot_mapping(
            self.block_table.gpu.numpy(), rows, positions[: len(rows)].numpy(), self.block_size
        )
        mapping = self.slot_mapping.gpu.numpy()
        mapping[: len(places)] = places
        mapping[len(places) :] = block_table.PAD_SLOT_ID

    return {_TARGET: compute_slot_mapping}


PATCH = Patch(
    name="patch_block_table",
    module="vllm.v1.worker.block_table",
    targets={_TARGET: "self num_reqs query_start_loc positions", "SlotMappingMode.NONE": None},
    why="vLLM maps tokens to KV blocks in a Triton kernel",
    remove_when="no supported vLLM has BlockTable (it went in 0.34.0)",
    build=_build,
)
