"""Write this folder: a tiny target, two EAGLE-3 heads, and the logits that speculators gives them.

speculators needs an older transformers than the plugin does, so run it on its own:

    uv run --no-project --with speculators==0.9.0 tests/heads/eagle3/make.py
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import LlamaConfig, LlamaForCausalLM

HERE = Path(__file__).parent
VOCAB = 96
DRAFT_VOCAB = 24
LAYERS = 7
SIZES = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=32,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=128,
)
HEADS = {
    "plain": dict(norm_before_residual=False),
    "normed": dict(norm_before_residual=True, fc_norm=True, norm_output=True),
}


def randomise(model):
    for name, weight in model.named_parameters():
        weight.copy_((float("norm" in name) + 0.2 * torch.randn_like(weight)).half())
    return model.eval()


def make_head(options):
    layers = LlamaConfig(**SIZES, num_hidden_layers=1, attn_implementation="eager")
    about = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path="target", architectures=["LlamaForCausalLM"]),
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layers,
        draft_vocab_size=DRAFT_VOCAB,
        speculators_config=about,
        **options,
    )
    head = randomise(Eagle3DraftModel(config))
    head.d2t = torch.randperm(VOCAB)[:DRAFT_VOCAB].sort().values - torch.arange(DRAFT_VOCAB)
    return head


@torch.no_grad()
def main():
    torch.manual_seed(0)
    target = randomise(LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=LAYERS)))
    tokens = torch.randint(3, VOCAB, (1, 35))
    for _ in range(24):
        tokens = torch.cat([tokens, target(tokens).logits[:, -1:].argmax(-1)], 1)
    states = target(tokens[:, :-1], output_hidden_states=True).hidden_states
    given = torch.cat([states[layer] for layer in (2, LAYERS // 2, LAYERS - 3)], -1)
    results = {"tokens": tokens[0]}
    for name, options in HEADS.items():
        head = make_head(options)
        steps = []
        head.lm_head.register_forward_hook(lambda *call, steps=steps: steps.append(call[2][0]))
        head(given, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=3)
        # [draft, position, logits], where each earlier draft is the text's own token.
        results[name] = torch.stack(steps)
        head.config.save_pretrained(HERE / name)
        (HERE / name / "config.py").unlink()
        weights = {
            key: tensor.half() if tensor.is_floating_point() else tensor
            for key, tensor in head.state_dict().items()
            if not key.startswith("verifier")
        }
        save_file(weights, HERE / name / "model.safetensors")
    save_file(results, HERE / "logits.safetensors")
    target.half().save_pretrained(HERE / "target")


if __name__ == "__main__":
    main()
