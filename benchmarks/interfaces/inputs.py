"""The models and the inputs. Inputs are new each time, so that no engine gains from a cache."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import soundfile
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import speech
from tests.adapters import make_adapter
from tests.families import config_class
from tests.models.quantisers import GROUP, awq
from tests.models.vision import picture

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = np.random.default_rng(1)
WORDS = re.findall(r"\w\S*", (Path(__file__).parents[2] / "LICENSE").read_text())
# No published model of these kinds is small enough, so their weights are random.
_SHARED = dict(vocab_size=49152, hidden_size=768, num_hidden_layers=8, tie_word_embeddings=True)
_SHARED |= dict(num_attention_heads=8, num_key_value_heads=2, head_dim=128, intermediate_size=2304)
_RANDOM_MODELS = {
    "qwen3_moe": dict(num_experts=32, num_experts_per_tok=4, moe_intermediate_size=384),
    "qwen3_5_text": dict(
        linear_num_key_heads=8, linear_num_value_heads=8, mamba_ssm_dtype="float32"
    ),
}


def random_model(model_type, folder):
    """A bfloat16 checkpoint of 100M to 300M weights, with SmolLM2's tokenizer."""
    torch.manual_seed(0)
    config = config_class(model_type)(**_SHARED | _RANDOM_MODELS[model_type], eos_token_id=2)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)


def four_bit_model(folder):
    """SmolLM2-135M, rounded to 4 bits in AWQ's layout."""
    AutoModelForCausalLM.from_pretrained(SMOLLM).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    stored = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        parts = awq(weight.half())[1] if "_proj" in name else {"weight": weight}
        stored |= {
            name.replace("weight", part): own.contiguous().clone() for part, own in parts.items()
        }
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors")
    scheme = dict(quant_method="awq", group_size=GROUP, bits=4, zero_point=True)
    config = json.loads((folder / "config.json").read_text()) | dict(quantization_config=scheme)
    (folder / "config.json").write_text(json.dumps(config))


def adapters(folder):
    """Four adapters of rank 16 for all of SmolLM2-135M's linear layers."""
    for number in range(1, 5):
        make_adapter(
            folder / str(number), SMOLLM, number, r=16, target_modules="all-linear", std=0.01
        )


def completions(requests, length, count, **more):
    """Random prompts, of up to a fifth more or fewer tokens than `length` if there are several."""
    lengths = np.linspace(0.8, 1.2, requests) * length if requests > 1 else [length]
    prompts = [RANDOM.integers(10, 10_000, int(own)).tolist() for own in lengths]
    return dict(method="complete", prompts=prompts, count=count, **more)


def sentences(count):
    """Sentences of 3 to 150 words, with a median of 18, from the licence's text."""
    lengths = RANDOM.lognormal(np.log(18), 0.7, count).clip(3, 150).astype(int)
    starts = RANDOM.integers(0, len(WORDS) - 150, count)
    return [" ".join(WORDS[at : at + length]) for at, length in zip(starts, lengths, strict=True)]


def clips(count, folder):
    """Spoken sentences of about 6 seconds."""
    text = "Clip number {} says that the river runs past the mill, under the bridge and to the sea."
    files = [str(folder / f"clip-{n}.wav") for n in range(count)]
    for file in files:
        soundfile.write(file, speech.speak(text.format(RANDOM.integers(1000))), speech.RATE)
    return dict(method="transcribe", files=files)


def images(count):
    """Chats that each ask for 24 tokens about a picture."""
    chats = []
    for seed in RANDOM.integers(0, 2**31, count):
        file = io.BytesIO()
        picture(384, 512, int(seed)).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts = [
            dict(type="image_url", image_url=dict(url=url)),
            dict(type="text", text="Describe it."),
        ]
        chats.append([dict(role="user", content=parts)])
    return dict(method="chat", chats=chats, count=24)
