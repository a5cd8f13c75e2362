"""Tiny random draft heads in their published forms, with oracles made of transformers' modules."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaModel, Qwen3Model
from transformers.modeling_layers import MtpLayer

from tests.families import load_oracle, make_checkpoint, randomise, tiny_config

EAGLE3 = Path(__file__).with_name("eagle3")


def in_authors_form(folder):
    """The fixture's plain head, as EAGLE-3's authors and SpecForge save theirs."""
    folder.mkdir()
    saved = json.loads((EAGLE3 / "plain/config.json").read_text())
    config = saved["transformer_layer_config"] | dict(
        architectures=["LlamaForCausalLM"], draft_vocab_size=saved["draft_vocab_size"]
    )
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(EAGLE3 / "plain/model.safetensors")
    renamed = {name.replace("layers.0", "midlayer"): value for name, value in tensors.items()}
    torch.save(renamed, folder / "pytorch_model.bin")
    return str(folder)


def eagle3_for(target, folder, layers=(0, 1, 2)):
    """A random EAGLE-3 head that fits any tiny target."""
    text = json.loads(Path(target, "config.json").read_text())
    text = text.get("text_config", text)
    width = text["hidden_size"]
    sizes = dict(hidden_size=width, vocab_size=text["vocab_size"])
    config = tiny_config("llama", num_hidden_layers=1, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    config.draft_vocab_size = text["vocab_size"]
    config.eagle_aux_hidden_state_layer_ids = list(layers)
    model = randomise(LlamaModel(config))
    tensors = {n.replace("layers.0", "midlayer"): t for n, t in model.state_dict().items()}
    del tensors["embed_tokens.weight"]
    for name in [n for n in tensors if n.split(".")[-2] in ("q_proj", "k_proj", "v_proj")]:
        tensors[name] = tensors[name].repeat(1, 2)
    tensors["midlayer.hidden_norm.weight"] = torch.ones(width)
    tensors["fc.weight"] = 0.1 * torch.randn(width, len(layers) * width)
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def eagle(folder):
    """A target, an EAGLE head with a bias, and the head as a function of embeddings and states."""
    target = make_checkpoint(folder / "target")
    config = tiny_config("llama", num_hidden_layers=1)
    config.architectures = ["LlamaForCausalLM"]
    model = randomise(LlamaModel(config), seed=1).eval()
    del model.embed_tokens
    model.layers[0].input_layernorm = model.norm = torch.nn.Identity()
    model.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size)
    config.save_pretrained(folder / "head")
    save_file(model.state_dict(), folder / "head/model.safetensors")

    def head(embeds, states):
        return model(inputs_embeds=model.fc(torch.cat([embeds, states], -1))).last_hidden_state

    return target, dict(method="eagle", model=str(folder / "head")), head


def eagle3_of_qwen3(folder):
    """The same for speculators' form with a Qwen3 layer, which reads only the last states."""
    target = make_checkpoint(folder / "target")
    config = tiny_config("qwen3", num_hidden_layers=1)
    model = Qwen3Model(config)
    del model.embed_tokens
    (layer,) = model.layers
    layer.hidden_norm = type(model.norm)(config.hidden_size, config.rms_norm_eps)
    for name in ("q_proj", "k_proj", "v_proj"):
        outputs = getattr(layer.self_attn, name).out_features
        setattr(layer.self_attn, name, torch.nn.Linear(2 * config.hidden_size, outputs, False))
    randomise(model, seed=1).eval()
    saved = json.loads((EAGLE3 / "plain/config.json").read_text())
    saved |= dict(transformer_layer_config=config.to_dict(), draft_vocab_size=config.vocab_size)
    saved |= dict(use_aux_hidden_state=False, norm_output=True, norm_before_residual=False)
    (folder / "head").mkdir()
    (folder / "head/config.json").write_text(json.dumps(saved))
    save_file(model.state_dict(), folder / "head/model.safetensors")

    def head(embeds, states):
        joined = torch.cat([layer.input_layernorm(embeds), layer.hidden_norm(states)], -1)
        rope = model.rotary_emb(embeds, torch.arange(embeds.shape[1])[None])
        mask = torch.full((embeds.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        states = states + layer.self_attn(joined, rope, mask)[0]
        return model.norm(states + layer.mlp(layer.post_attention_layernorm(states)))

    return target, dict(method="eagle3", model=str(folder / "head")), head


def mtp(folder, family):
    """The same for a target that holds its MTP head, which is transformers' MtpLayer."""
    is_qwen = family.startswith("qwen")
    count = {"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1}
    target = make_checkpoint(folder / "target", family, **count)
    # The last layer of another such model has experts and full attention, as the head's does.
    donor = make_checkpoint(folder / "donor", family, seed=1)
    decoder = load_oracle(donor).get_decoder()
    at = max(at for at, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn"))
    layer = MtpLayer(decoder.config, type(decoder.layers[at]), type(decoder.norm), at)
    randomise(layer, seed=2).eval().mtp_block = decoder.layers[at]

    prefix = "mtp." if is_qwen else f"model.layers.{len(decoder.layers)}."
    names = dict(enorm="enorm", hnorm="hnorm", eh_proj="eh_proj", post_norm="shared_head.norm")
    if is_qwen:
        published = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        names = dict(zip(names, published, strict=True))
    tensors = load_file(f"{target}/model.safetensors")
    tensors |= {f"{prefix}{new}.weight": getattr(layer, old).weight for old, new in names.items()}
    for name, tensor in load_file(f"{donor}/model.safetensors").items():
        if f".layers.{at}." in name:
            tensors[prefix + "layers.0." * is_qwen + name.split(f".layers.{at}.")[1]] = tensor
    save_file(tensors, f"{target}/model.safetensors", metadata={"format": "pt"})

    def head(embeds, states):
        positions = torch.arange(embeds.shape[1])[None]
        if not is_qwen:
            embeds = embeds * (positions[..., None] > 0)
        mask = torch.full((embeds.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        axes = positions.expand(3, 1, -1) if family == "qwen3.5" else positions
        rope = decoder.rotary_emb(embeds, axes)
        return layer(embeds, states, rope, mask, positions, None)

    return target, dict(method="mtp"), head


@torch.no_grad()
def head_logits(target, head, tokens, known, index):
    """The logits of draft `index` after `known` tokens, if the earlier drafts follow `tokens`."""
    ids = torch.tensor([tokens])
    states = target(ids[:, : known - 1], output_hidden_states=True).hidden_states[-1]
    for step in range(index + 1):
        output = head(target.get_input_embeddings()(ids[:, 1 : known + step]), states)[:, -1:]
        states = torch.cat([states, output], 1)
    return target.lm_head(output)[0, 0].numpy()
