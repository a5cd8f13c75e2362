import inspect

import numpy as np
import pytest
import torch
from vllm.triton_utils import HAS_TRITON

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.kv_cache.slot_mapping import compute_slot_mapping

block_table = pytest.importorskip("vllm.v1.worker.block_table")


def make_table(kernel_block_size=4, **options):
    if "kernel_block_size" in inspect.signature(block_table.BlockTable).parameters:
        options["kernel_block_size"] = kernel_block_size
    elif kernel_block_size != 4:
        pytest.skip("this vLLM does not split blocks")
    cpu = torch.device("cpu")
    table = block_table.BlockTable(4, 3, 2, 7, False, cpu, cp_kv_cache_interleave_size=1, **options)
    for row, blocks in enumerate([[5, 2], [9], [7]]):
        table.add_row(blocks, row)
    table.commit_block_table(3)
    return table


def compute(table):
    table.compute_slot_mapping(3, torch.tensor([0, 3, 3, 5]), torch.tensor([3, 4, 5, 0, 1]))
    return table.slot_mapping.gpu.tolist()


@pytest.mark.skipif(HAS_TRITON, reason="needs a host with no Triton")
def test_stock_needs_triton(stock):
    with stock(block_table), pytest.raises(TypeError, match=r"not subscriptable|inspect kernel"):
        compute(make_table())


@pytest.mark.parametrize("kernel_block_size", [4, 2])
def test_tokens_land_in_their_blocks(kernel_block_size):
    expected = [5 * 4 + 3, 2 * 4, 2 * 4 + 1, 7 * 4, 7 * 4 + 1, -1, -1]
    assert compute(make_table(kernel_block_size)) == expected


def test_mode_none_writes_nothing():
    table = make_table(slot_mapping_mode=block_table.SlotMappingMode.NONE)
    table.slot_mapping.gpu.fill_(42)
    assert compute(table) == [42] * 7


def test_context_parallelism_is_refused():
    table = make_table()
    table.dcp_world_size = 2
    with pytest.raises(UnsupportedError, match="decode_context_parallel_size"):
        compute(table)


def test_padding_and_places_beyond_int32():
    table = np.array([[2**30]], np.int32)
    assert compute_slot_mapping(table, np.array([0, 0]), np.array([-1, 3]), 16).tolist() == [
        -1,
        2**34 + 3,
    ]
