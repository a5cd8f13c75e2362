"""The graph of a block draft. A row is some context tokens, and then perhaps a block."""

import contextlib

import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from vllm_qaic.export.markers import mark, select_tokens
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, static_dim
from vllm_qaic.models.block_drafts import Block


def block_logits(
    lm: PreTrainedModel,
    input_ids: torch.Tensor,
    positions: torch.Tensor,
    given: dict[str, torch.Tensor],
) -> torch.Tensor:
    """Run the draft. A context token only writes its keys and values: its own result is unused."""
    draft = lm.draft
    decoder = lm.get_decoder()
    context = draft(given[names.GIVEN_STATES])
    is_context = given[names.IS_CONTEXT] > 0

    def with_context(_: torch.nn.Module, __: object, normed: torch.Tensor) -> torch.Tensor:
        return torch.where(is_context, context, normed)

    with contextlib.ExitStack() as hooks:
        for layer in decoder.layers:
            hooks.enter_context(layer.input_layernorm.register_forward_hook(with_context))
        states = decoder(input_ids=input_ids, position_ids=positions, use_cache=False)[0]
    if not hasattr(draft, "markov_w1"):
        return lm.lm_head(states)
    # A graph selects its tokens once, so each one's row of the first factor goes with its state.
    selected = select_tokens(lm, (torch.cat([states, draft.markov_w1(input_ids)], -1),))
    width = states.shape[-1]
    base = torch.nn.functional.linear(selected[..., :width], lm.lm_head.weight)
    by_draft = getattr(draft, "markov_by_draft", draft.markov_w1)
    factors = [by_draft.weight, draft.markov_w2.weight.T]
    return mark(names.MARKOV, [base, selected[..., width:], *factors])


def unroll_markov(model: ir.Model, block: Block) -> None:
    """Replace the marker. From left to right, each draft's likeliest token biases the next one.

    The selected tokens are taken as consecutive blocks, however they are laid out. In a run that
    wants one token's logits, the result means nothing, and nobody drafts from it.
    """
    editor = Editor(model, "markov")
    op = editor.op
    for marker in editor.nodes(names.MARKOV):
        base, anchors, by_draft, second = inputs_of(marker)
        by_token = editor.integers(-1, static_dim(base, 2))
        flat = op("Reshape", base, by_token)
        count = editor.length(flat, axis=0)
        starts = op("Range", editor.constant(0), count, editor.constant(block.width))
        last = op("Sub", count, editor.constant(1))
        previous = op(
            "Gather", op("Reshape", anchors, editor.integers(-1, block.markov_rank)), starts
        )
        columns = []
        for at in range(block.width):
            logits = op("Gather", flat, op("Min", op("Add", starts, editor.constant(at)), last))
            if at >= block.width - block.drafts:
                logits = op("Add", logits, op("MatMul", previous, second))
                previous = op("Gather", by_draft, op("ArgMax", logits, axis=1, keepdims=0))
            columns.append(logits)
        joined = op("Reshape", op("Concat", *columns, axis=1), by_token)
        biased = editor.slice(joined, 0, op("Shape", flat, end=1), axis=0)
        editor.replace(marker.outputs[0], op("Reshape", biased, op("Shape", base)))
    editor.finish()
