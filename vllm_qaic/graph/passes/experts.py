"""Choose how a mixture of experts reads its banks."""

from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.graph.experts import expert_markers
from vllm_qaic.graph.passes.base import Pass, Phase


@dataclass(frozen=True)
class ExpertForms(Pass):
    """Small runs gather the chosen experts, and large ones read each expert once."""

    # Runs of at most so many tokens gather their experts. None: every run does.
    gather_up_to: int | None

    revision = 2
    phase = Phase.FORMS
    shown = "Only if every run gathers: QEff `modeling_qwen3_moe.py`, Lab `perop_moe/README.md`"

    @property
    def is_shown(self) -> bool:
        """Only the gathered form is the vendor's."""
        return self.gather_up_to is None

    def gathers(self, tokens: int) -> bool:
        """Whether a run of so many tokens, padding included, gathers its experts."""
        return self.gather_up_to is None or tokens <= self.gather_up_to

    def summary(self, in_lanes: bool) -> str:
        """The forms in words, for a report."""
        large = "each expert the tokens that chose it, in a lane"
        if self.gather_up_to is None:
            return "every run gathers the chosen experts"
        if self.gather_up_to == 0:
            return f"every run gives {large}" if in_lanes else "every run reads all the experts"
        return (
            f"runs of up to {self.gather_up_to} token(s) gather the chosen experts, and larger "
            f"ones {f'give {large}' if in_lanes else 'read each expert once'}"
        )

    def apply(self, model: ir.Model) -> None:
        """Choose these forms for every bank."""
        for marker in expert_markers(model):
            marker.is_chosen = True
            marker.gather_up_to = self.gather_up_to
