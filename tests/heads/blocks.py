"""Tiny random block drafts in their published forms. The oracle is their authors' own code."""

import functools
import importlib.util
import json
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tests.families import randomise, tiny_config

MASK, RANK = 3, 32


@functools.cache
def _module(file):
    """One file of a package in requirements/oracles.txt."""
    spec = importlib.util.spec_from_file_location("oracle", Path(sys.prefix, "oracles", file))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class BlockDraft(NamedTuple):
    settings: dict
    model: torch.nn.Module
    markov: torch.nn.Module | None
    from_anchor: bool
    # For a draft with a vocabulary of its own: its head, and the target's id for each logit.
    lm_head: torch.nn.Module | None
    ids: torch.Tensor

    @torch.no_grad()
    def logits(self, target, tokens):
        """The logits of each draft that follows `tokens`."""
        count = self.settings["num_speculative_tokens"]
        width = count + (not self.from_anchor)
        known = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        states = _module("dflash/model.py").extract_context_feature(
            known, self.model.target_layer_ids
        )
        block = torch.tensor([[tokens[-1], *[MASK] * (width - 1)]])
        hidden = self.model(
            target_hidden=states,
            noise_embedding=target.get_input_embeddings()(block),
            position_ids=torch.arange(len(tokens) - 1 + width)[None],
        )[:, -count:]
        rows = list(self.model.compute_logits(hidden, self.lm_head or target.lm_head)[0])
        previous = block[:, :1]
        for at in range(count if self.markov else 0):
            bias = self.markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
            rows[at] = rows[at] + bias[0, 0]
            previous = self.ids[rows[at].argmax()].reshape(1, 1)
        return torch.stack(rows).numpy()


def block_draft(target, folder, form="z-lab", drafts=3, layer_ids=(0, 1), **fields):
    """`form` is z-lab, deepseek, specforge, speculators-dflash or speculators-dspark."""
    text = json.loads(Path(target, "config.json").read_text())
    text = text.get("text_config", text)
    width, vocab = text["hidden_size"], text["vocab_size"]
    method = "dflash" if form in ("z-lab", "speculators-dflash") else "dspark"
    config = tiny_config(
        "qwen3", num_hidden_layers=2, hidden_size=width, vocab_size=vocab, **fields
    )
    layers = config.to_dict()
    config.num_target_layers = text["num_hidden_layers"]
    config.dflash_config = own = dict(mask_token_id=MASK, target_layer_ids=list(layer_ids))
    model = randomise(_module("dflash/model.py").DFlashDraftModel(config), seed=1).eval()
    tensors = dict(model.state_dict())
    ids, lm_head, markov = torch.arange(vocab), None, None
    markov_fields = dict(markov_rank=RANK, markov_head_type="vanilla", enable_confidence_head=True)
    sizes = dict(block_size=8, num_target_layers=text["num_hidden_layers"])
    if form.startswith("speculators"):
        ids = torch.arange(1, vocab, 3)
        lm_head = randomise(torch.nn.Linear(width, len(ids), bias=False), seed=2)
        is_kept = torch.isin(torch.arange(vocab), ids)
        tensors |= {
            "lm_head.weight": lm_head.weight,
            "d2t": ids - torch.arange(len(ids)),
            "t2d": is_kept,
        }
        proposal = dict(proposal_type="greedy", speculative_tokens=drafts)
        verifier = dict(name_or_path=str(target), architectures=[])
        saved = dict(
            speculators_model_type=method,
            speculators_config=dict(
                algorithm=method, proposal_methods=[proposal], verifier=verifier
            ),
            transformer_layer_config=layers,
            aux_hidden_state_layer_ids=[layer + 1 for layer in layer_ids],
            draft_vocab_size=len(ids),
            mask_token_id=MASK,
            block_size=8,
            sliding_window_non_causal=False,
        ) | (markov_fields if method == "dspark" else {})
    elif form == "deepseek":
        saved = layers | sizes | own | markov_fields | dict(architectures=["Qwen3DSparkModel"])
    elif form == "specforge":
        saved = (
            layers
            | sizes
            | dict(architectures=["DSparkDraftModel"], dflash_config=own | markov_fields)
        )
    else:
        saved = layers | sizes | dict(architectures=["DFlashDraftModel"], dflash_config=own)
    if method == "dspark":
        markov = _module("speculators/models/dspark/model_definitions.py").MarkovHead(
            verifier_vocab_size=vocab,
            draft_vocab_size=len(ids),
            markov_rank=RANK,
            hidden_size=width,
        )
        for weight in randomise(markov, seed=3).parameters():
            # So that the bias changes which token is likeliest.
            weight.data *= 0.5 / weight.data.std()
        tensors |= {f"markov_head.{name}": weight for name, weight in markov.state_dict().items()}
        tensors["confidence_head.proj.weight"] = torch.zeros(1, width + RANK)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(saved))
    save_file({name: t.detach() for name, t in tensors.items()}, folder / "model.safetensors")
    settings = dict(method=method, model=str(folder), num_speculative_tokens=drafts)
    return BlockDraft(settings, model, markov, form in ("deepseek", "specforge"), lm_head, ids)
