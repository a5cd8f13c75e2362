"""Multiply by a checkpoint's 4-bit weights as they are."""

from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.graph.editor import Editor, inputs_of
from vllm_qaic.graph.experts import expert_markers
from vllm_qaic.graph.passes.base import Pass, Phase
from vllm_qaic.graph.stored_weights import FourBitWeight

DOMAIN = "com.microsoft"
FOUR_BIT_MATMUL = "MatMulNBits"


@dataclass(frozen=True)
class FourBitWeights(Pass):
    """A 4-bit linear layer becomes MatMulNBits, and a 4-bit bank of experts is read packed."""

    # If not, the banks are unpacked. A packed one is read whole, as the vendor's are.
    banks: bool = True

    revision = 2
    phase = Phase.WEIGHTS
    shown = "Only for linear layers: QEff `customop/matmulnbits.py`"

    @property
    def is_shown(self) -> bool:
        """A packed bank needs the dense form of experts, which is not the vendor's."""
        return not self.banks

    def apply(self, model: ir.Model) -> None:
        """Give each reader of a 4-bit weight its codes, scales and zero points."""
        editor = Editor(model, "four_bit")
        if self.banks:
            _keep_banks(editor)
        _keep_linears(editor)


def _keep_banks(editor: Editor) -> None:
    stored = editor.graph.initializers
    for marker in expert_markers(editor.model):
        rows, weights, chosen = inputs_of(marker.node)
        if isinstance(bank := weights.const_value, FourBitWeight):
            codes, *others = (stored.get(str(p.name)) or editor.initializer(p) for p in bank.parts)
            editor.connect(marker.node, [rows, codes, chosen, *others])
            marker.is_chosen = True
            marker.gather_up_to = 0
            marker.projection = marker.projection._replace(block=bank.layout.block)


def _keep_linears(editor: Editor) -> None:
    for weight in list(editor.graph.initializers.values()):
        tensor = weight.const_value
        matmuls = [node for node, at in weight.uses() if (node.op_type, at) == ("MatMul", 1)]
        if not (isinstance(tensor, FourBitWeight) and matmuls):
            continue
        parts = [editor.initializer(part) for part in tensor.parts]
        layout = tensor.layout
        sizes = {"K": layout.depth, "N": layout.width, "bits": 4, "block_size": layout.block}
        for node in matmuls:
            # Changed in place, so that it keeps its names, its marks and its subgraph.
            node.domain = DOMAIN
            node.op_type = FOUR_BIT_MATMUL
            editor.connect(node, [inputs_of(node)[0], *parts])
            node.attributes.update({name: ir.AttrInt64(name, n) for name, n in sizes.items()})
        editor.model.opset_imports[DOMAIN] = 1
