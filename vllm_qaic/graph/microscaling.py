"""The card's two block formats, MXFP6 (E2M3) and MXINT8, after OCP Microscaling 1.0.

A block is 32 elements along the last axis with one power-of-two scale. A card's MXFP6 scale is
twice OCP's, so a block's largest element is from 2 to 4, and not from 4 to 7.5.
"""

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph.editor import Editor

BLOCK = 32
MXFP6_BYTES = 25 / BLOCK
MXINT8_BYTES = 33 / BLOCK
# By rule: how far an MXFP6 block's exponent is below that of its largest element.
MXFP6_RULES = {"card": 1, "ocp": 2}


def _blocks(values: np.ndarray) -> np.ndarray:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % BLOCK)]
    padded = np.pad(values.astype(np.float32, copy=False), padding)
    return padded.reshape(*values.shape[:-1], -1, BLOCK)


def _unblock(elements: np.ndarray, steps: np.ndarray, length: int) -> np.ndarray:
    return (elements * steps[..., None]).reshape(*steps.shape[:-1], -1)[..., :length]


def _power_of_two_below(magnitudes: np.ndarray) -> np.ndarray:
    """Clearing a float's mantissa leaves 2 ** floor(log2(x))."""
    return (magnitudes.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32)


def mxfp6_steps(peaks: np.ndarray, rule: str = "card") -> np.ndarray:
    """An eighth of the scale of each block, from the float32 magnitude of its largest element."""
    # The floor keeps the step of an all-zero block a normal number.
    largest = np.maximum(peaks, np.float32(2.0**-120))
    return _power_of_two_below(largest) / np.float32(8 << MXFP6_RULES[rule])


def nearest_eighths(eighths: np.ndarray, largest: int = 60) -> np.ndarray:
    """Round float32 counts of eighths to those that E2M3 holds."""
    # Three mantissa bits: the spacing is 1 below 16 eighths, and doubles with each octave.
    spacing = np.maximum(_power_of_two_below(eighths) / 8, 1)
    return np.clip(np.rint(eighths / spacing) * spacing, -largest, largest)


def encode_mxfp6(values: np.ndarray, rule: str = "card") -> tuple[np.ndarray, np.ndarray]:
    """Encode as MXFP6: integers [..., blocks, 32], and the steps [..., blocks] that scale them.

    An element is a multiple of 1/8 up to 7.5, so int8 holds it exactly, counted in eighths.
    """
    blocks = _blocks(values)
    steps = mxfp6_steps(np.abs(blocks).max(axis=-1), rule)
    return nearest_eighths(blocks / steps[..., None]).astype(np.int8), steps


def round_mxfp6(values: np.ndarray, rule: str = "card") -> np.ndarray:
    """Round to the nearest MXFP6 values, in blocks along the last axis."""
    return _unblock(*encode_mxfp6(values, rule), values.shape[-1])


def round_mxint8_in_graph(editor: Editor, values: ir.Value, length: int) -> ir.Value:
    """Add nodes that round each run of `length` consecutive elements to MXINT8."""
    op = editor.op
    padding = -length % BLOCK

    def number(value: float) -> ir.Value:
        return editor.constant(value, np.float32)

    rows = values
    if padding:
        rows = op("Reshape", rows, editor.constant([-1, length]))
        rows = op("Pad", rows, editor.constant([0, 0, 0, padding]))
    blocks = op("Reshape", rows, editor.constant([-1, BLOCK]))
    largest = editor.reduce("ReduceMax", op("Abs", blocks), [1])
    # Rump's "unit in the first place": the power of two at or below x, exactly and with no log.
    spread = op("Mul", op("Max", largest, number(2.0**-120)), number((2**23 + 1) / 64))
    step = op("Sub", spread, op("Mul", spread, number(1 - 2.0**-24)))
    elements = op("Clip", op("Round", op("Div", blocks, step)), number(-127), number(127))
    rounded = op("Mul", elements, step)
    if padding:
        rounded = op("Reshape", rounded, editor.constant([-1, length + padding]))
        rounded = op("Slice", rounded, *(editor.constant([edge]) for edge in (0, length, 1)))
    return op("Reshape", rounded, op("Shape", values))
