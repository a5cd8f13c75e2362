"""Write weights in the layouts that `kernels/linear/` reads: [panels, blocks, block size].

Each function takes a [depth, columns] weight, or one for each expert.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from vllm_qaic.backends.sim.kernels.linear.mxfp6 import BLOCK_BYTES, EIGHTHS, SMALLEST_EXPONENT
from vllm_qaic.backends.sim.kernels.linear.panels import PANEL
from vllm_qaic.graph.microscaling import BLOCK, encode_mxfp6
from vllm_qaic.graph.stored_weights import unpack_nibbles
from vllm_qaic.graph.weight_file import WeightFile, read_weight

# The code of each value in eighths, which is taken as a byte.
_CODES = np.zeros(256, np.uint8)
_CODES[EIGHTHS] = np.arange(64)
# Small enough to stay in the CPU's cache through the rounding's many passes.
_PIECE_ELEMENTS = 2**16
# A longer block of 4-bit codes is cut up, since its inputs share one step.
_LONGEST_BLOCK = 256


def _by_panels(pack: Callable[..., np.ndarray], *parts: np.ndarray) -> Iterator[np.ndarray]:
    """Pack a few panels at a time. Each part is [..., columns, any], and is padded with zeros."""
    columns, length = parts[0].shape[-2:]
    step = max(1, _PIECE_ELEMENTS // length // PANEL) * PANEL
    for expert in np.ndindex(parts[0].shape[:-2]):
        for start in range(0, columns, step):
            pieces = (part[expert][start : start + step] for part in parts)
            yield pack(*(np.pad(p, [(0, -len(p) % PANEL), (0, 0)]) for p in pieces))


def pack_floats(weight: ir.Value, file: WeightFile) -> ir.ExternalTensor:
    """Keep a weight's float16 or float32. The graph sees float16 as uint16, so it stays narrow."""
    exact = read_weight(weight)
    *experts, depth, columns = exact.shape
    element = np.uint16 if exact.dtype == np.float16 else np.float32

    def pack(by_column: np.ndarray) -> np.ndarray:
        return by_column.reshape(-1, PANEL, depth).swapaxes(1, 2).view(element)

    shape = (*experts, -(-columns // PANEL), depth, PANEL)
    return file.add(
        f"{weight.name}.panels", element, shape, _by_panels(pack, exact.swapaxes(-1, -2))
    )


def pack_mxfp6(weight: ir.Value, file: WeightFile) -> ir.ExternalTensor:
    """Round a weight to MXFP6, as a card does."""
    exact = read_weight(weight)
    *experts, depth, columns = exact.shape
    shape = (*experts, -(-columns // PANEL), -(-depth // BLOCK), BLOCK_BYTES)
    pieces = _by_panels(_rounded_panels, exact.swapaxes(-1, -2))
    return file.add(f"{weight.name}.mxfp6", np.uint8, shape, pieces)


def _rounded_panels(by_column: np.ndarray) -> np.ndarray:
    eighths, steps = encode_mxfp6(np.ascontiguousarray(by_column))
    return mxfp6_panels(eighths, (steps.view(np.uint32) >> 23).astype(np.uint8))


def mxfp6_panels(eighths: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Pack whole panels, from int8 [columns, blocks, 32] and their steps' float32 exponents."""
    panels = len(eighths) // PANEL
    blocks = eighths.shape[1]
    eighths = eighths * (exponents >= SMALLEST_EXPONENT)[..., None]
    exponents = np.maximum(exponents, SMALLEST_EXPONENT)
    # From (panel, column, block, half, 4 depths) to (4 depths, panel, block, half, column).
    codes = _CODES[eighths.view(np.uint8)].view(np.uint32).reshape(panels, PANEL, blocks, 2, 4)
    *first, last = codes.transpose(4, 0, 2, 3, 1)
    arrays = [own | (last >> 2 * index & 0x03030303) << 6 for index, own in enumerate(first)]
    packed = np.ascontiguousarray(np.stack(arrays, axis=3)).view(np.uint8)
    by_block = exponents.reshape(panels, PANEL, blocks).swapaxes(1, 2)
    return np.concatenate([packed.reshape(panels, blocks, -1), by_block], axis=2)


def pack_four_bit(
    parts: list[ir.Value], shape: tuple[int, ...], order: np.ndarray | None, file: WeightFile
) -> ir.ExternalTensor:
    """Rearrange codes, scales and zero points, which are by column. `shape` is [..., columns].

    `order` lists the depths so that those of a block are together, if they are not already.
    """
    codes, scales, zeros = (read_weight(part).reshape(*shape, -1) for part in parts)
    depth = 2 * codes.shape[-1]
    given = scales.shape[-1]
    block = math.gcd(depth // given, _LONGEST_BLOCK)
    blocks = depth // block

    def pack(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        numbers = unpack_nibbles(codes)[:, slice(None) if order is None else order]
        # Each lane has the even depths of 8, and then the odd ones.
        eights = numbers.reshape(-1, 2, 2, 2)
        lanes = (eights[:, :, 0] | eights[:, :, 1] << 4).swapaxes(1, 2)
        words = np.ascontiguousarray(lanes).reshape(len(codes), blocks, -1).view(np.int32)
        facts = np.stack([scales, scales * unpack_nibbles(zeros)[:, :given]], axis=2)
        facts = facts.astype(np.float32).repeat(blocks // given, axis=1).view(np.int32)
        whole = np.concatenate([words, facts], axis=2)
        return whole.reshape(-1, PANEL, blocks, whole.shape[2]).transpose(0, 2, 3, 1)

    packed = (*shape[:-1], -(-shape[-1] // PANEL), blocks, (block // 8 + 2) * PANEL)
    return file.add(
        f"{parts[0].name}.panels", np.int32, packed, _by_panels(pack, codes, scales, zeros)
    )
