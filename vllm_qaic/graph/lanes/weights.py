"""A stored weight in the arrangement that a batched MatMul needs."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.weight_file import DerivedWeight, read_weight

_Arrange = Callable[[np.ndarray], np.ndarray]


class _Rearranged(DerivedWeight):
    """Elements of another weight, which are picked when a back end writes them."""

    def __init__(
        self, name: str, source: ir.Value, shape: Sequence[int], arrange: _Arrange
    ) -> None:
        assert source.const_value is not None
        super().__init__(name, source.const_value.dtype, shape, [])
        self._source = source
        self._arrange = arrange

    def numpy(self) -> np.ndarray:
        """The elements, in its own shape."""
        return self._arrange(read_weight(self._source)).reshape(self.shape.numpy())


def rearranged(
    editor: Editor, source: ir.Value, suffix: str, shape: Sequence[int], arrange: _Arrange
) -> ir.Value:
    """Add the initializer that holds `arrange` of a weight."""
    return _add(editor, source, _Rearranged(f"{source.name}.{suffix}", source, shape, arrange))


def part_of_bank(editor: Editor, bank: ir.Value, first: int, shape: Sequence[int]) -> ir.Value:
    """Add the initializer that holds consecutive experts, with zeros for any past the last."""
    stored = bank.const_value
    assert stored is not None
    experts = stored.shape.numpy()[0]
    missing = max(0, first + shape[0] - experts)
    suffix = f"from_{first}"
    if missing or type(stored) is not ir.ExternalTensor:

        def padded(whole: np.ndarray) -> np.ndarray:
            zeros = np.zeros((missing, *whole.shape[1:]), whole.dtype)
            return np.concatenate([whole[first : first + shape[0]], zeros])

        return rearranged(editor, bank, suffix, shape, padded)
    # A range of the export's file, so that the compiler's input takes no more of the disk.
    each = stored.nbytes // experts
    part = ir.ExternalTensor(
        stored.location,
        (stored.offset or 0) + first * each,
        shape[0] * each,
        stored.dtype,
        shape=ir.Shape(shape),
        name=f"{bank.name}.{suffix}",
        base_dir=stored.base_dir,
    )
    return _add(editor, bank, part)


def _add(editor: Editor, source: ir.Value, tensor: ir.ExternalTensor) -> ir.Value:
    """Layers may share a weight, and then they share its new form too."""
    value = editor.graph.initializers.get(str(tensor.name)) or editor.initializer(tensor)
    value.metadata_props.update(source.metadata_props)
    return value
