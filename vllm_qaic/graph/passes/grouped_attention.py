"""The form of attention that keeps its KV cache under the compiler's flag -mdts-mos=1."""

from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph.attention.markers import attention_layers
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.lanes.heads import HeadGroups, MixesHeads
from vllm_qaic.graph.passes.base import Pass, Phase


@dataclass(frozen=True)
class GroupedAttention(Pass):
    """Each chip has a group of heads, which is the leading axis of attention's matmuls."""

    groups: int
    # If any run has several rows, the scores keep their rows first.
    has_one_row: bool = True

    phase = Phase.LANES
    shown = "Only with one row and four KV heads, on four chips: Lab `mdts_flag/README.md`"

    @property
    def is_shown(self) -> bool:
        """The vendor has no such graph."""
        return False

    def apply(self, model: ir.Model) -> None:
        """Group each layer's projections, and its scores."""
        editor = Editor(model, "groups")
        groups = HeadGroups(editor, self.groups, self.has_one_row)
        for layer in attention_layers(editor):
            try:
                for at, by_head in enumerate(layer.projections):
                    layer.node.replace_input_with(at, groups.project(by_head))
                groups.replace_output(layer.node.outputs[0])
            except MixesHeads:
                raise UnsupportedError(
                    "This model's attention cannot be divided by head. Set skip_passes to "
                    "GroupedAttention."
                ) from None
            layer.groups = self.groups if self.has_one_row else 1
        editor.finish()
