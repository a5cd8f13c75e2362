"""A draft head as a short model of transformers', with a few modules added or replaced.

At position p it takes the target's hidden states at p and the token at p + 1, and predicts the
token at p + 2. For a further draft it takes its own hidden state, and its own token.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from transformers import PreTrainedConfig

from vllm_qaic.graph import names
from vllm_qaic.graph.passes.hidden_states import FINAL
from vllm_qaic.models.block_drafts import BlockModules, block_inputs, block_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The attribute of a config that holds a Head's fields.
HEAD_FIELD = "qaic_head"
BLOCK_METHODS = ("dflash", "dspark")


class Head(NamedTuple):
    """What a head has beyond the config of its layers."""

    # eagle3, eagle, mtp, or one of BLOCK_METHODS.
    method: str
    # The width of the target's states, and how many of its layers they come from.
    given_width: int
    given_parts: int = 1
    # The width of its logits, if that is not the target's.
    vocab_size: int = 0
    # These are EAGLE-3's, by the names in its configs.
    use_aux_hidden_state: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = True
    # DeepSeek's MTP sees no token at position 0.
    hides_first_token: bool = False
    # Which of the target's layers those are.
    given_layers: tuple[int, ...] = (FINAL,)


def head_of(config: PreTrainedConfig) -> Head | None:
    """The head that a config describes, or None for any other model."""
    fields = getattr(config, HEAD_FIELD, None)
    return Head(**fields) if fields else None


def head_inputs(config: PreTrainedConfig) -> dict[str, int]:
    """A head's inputs for each token, with their widths. Empty for any other model."""
    if (head := head_of(config)) is None:
        return {}
    flags = {names.IS_DRAFT: 1} if head.use_aux_hidden_state else {}
    if block := block_of(config):
        flags = block_inputs(config, block)
    return {names.GIVEN_STATES: head.given_width} | flags


class HeadInput(torch.nn.Module):
    """Makes the first layer's input from a token's embedding and the hidden states."""

    def __init__(self, head: Head, config: PreTrainedConfig, norm: type[torch.nn.Module]) -> None:
        super().__init__()
        self.head = head
        self.width = width = config.hidden_size

        def make_norm(size: int, is_used: bool) -> torch.nn.Module:
            return norm(size, eps=config.rms_norm_eps) if is_used else torch.nn.Identity()

        self.embedding_norm = make_norm(width, head.method != "eagle")
        self.hidden_norm = make_norm(width, head.method != "eagle")
        self.input_norm = make_norm(head.given_width, head.norm_before_fc)
        part = head.given_width // head.given_parts
        self.fc_norm = torch.nn.ModuleList(
            make_norm(part, head.fc_norm) for _ in range(head.given_parts)
        )
        if head.method != "eagle3":
            self.fc = torch.nn.Linear(2 * width, width, bias=head.method == "eagle")
        elif head.use_aux_hidden_state:
            self.fc = torch.nn.Linear(head.given_width, width, bias=False)
        # What EAGLE-3's first attention takes, from the latest call.
        self._joined: list[torch.Tensor] = []

    def forward(
        self,
        embeds: torch.Tensor,
        positions: torch.Tensor,
        states: torch.Tensor,
        is_draft: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The residual stream, [batch, tokens, width]. A draft's state is first in `states`."""
        head = self.head
        if head.hides_first_token:
            embeds = torch.where(positions[..., None] > 0, embeds, 0.0)
        if is_draft is not None:
            given = self.input_norm(states)
            if head.fc_norm:
                parts = zip(self.fc_norm, given.chunk(head.given_parts, -1), strict=True)
                given = torch.cat([norm(part) for norm, part in parts], -1)
            states = torch.where(is_draft > 0, states[..., : self.width], self.fc(given))
        normed = self.hidden_norm(states)
        joined = torch.cat([self.embedding_norm(embeds), normed], -1)
        if head.method != "eagle3":
            return self.fc(joined)
        self._joined[:] = [joined]
        return normed if head.norm_before_residual else states

    def attention_input(self, _: torch.Tensor) -> torch.Tensor:
        """Stand in for the first norm of EAGLE-3's first layer."""
        return self._joined.pop()


def add_head_modules(lm: "PreTrainedModel") -> None:
    """Turn a causal LM into the head that its config describes, if any. New weights are empty."""
    if (head := head_of(lm.config)) is None:
        return
    with torch.device("meta"):
        if head.vocab_size:
            lm.lm_head = torch.nn.Linear(lm.config.hidden_size, head.vocab_size, bias=False)
        if block := block_of(lm.config):
            lm.draft = BlockModules(lm, block, head.given_width)
        else:
            _add_modules(lm, head)


def _add_modules(lm: "PreTrainedModel", head: Head) -> None:
    decoder = lm.get_decoder()
    first = decoder.layers[0]
    width = lm.config.hidden_size
    lm.draft = HeadInput(head, lm.config, type(decoder.norm))
    if head.method != "mtp":
        first.input_layernorm = torch.nn.Identity()
    if head.method == "eagle":
        decoder.norm = torch.nn.Identity()
    if head.method == "eagle3":
        first.input_layernorm.forward = lm.draft.attention_input
        for name in ("q_proj", "k_proj", "v_proj"):
            old = getattr(first.self_attn, name)
            wide = torch.nn.Linear(2 * width, old.out_features, bias=False)
            wide.bias = old.bias
            setattr(first.self_attn, name, wide)
