"""Pickles, NVFP4, bitsandbytes and GGUF. Each format's own library makes the file."""

import json
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from vllm import EngineArgs

from tests.devices import checkpoint_of
from tests.engines import TINY_ENGINE, assert_logprobs_match, engine, generate
from tests.families import load_oracle, make_checkpoint, random_tokens
from vllm_qaic.checkpoints.find import find_checkpoint
from vllm_qaic.checkpoints.lazy import read
from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError

MODELOPT = Path(__file__).with_name("modelopt")


def configure(model, **arguments):
    return EngineArgs(str(model), **TINY_ENGINE | arguments).create_engine_config()


def assert_loads(model, expected, **arguments):
    """As an engine would load it."""
    config = configure(model, **arguments)
    loaded = find_checkpoint(config, config.model_config).load().state_dict()
    for name, weight in expected.items():
        torch.testing.assert_close(read(loaded[name]), weight, msg=name)


def assert_serves(model, oracle, **arguments):
    with engine(str(model), **arguments) as llm:
        (result,) = generate(llm, [random_tokens(20)], max_tokens=3, logprobs=-1)
    assert_logprobs_match(result, oracle)


def as_exported(oracle, quantised):
    """An export holds what it has unpacked in fp16, as a card does."""
    for name, weight in oracle.named_parameters():
        if weight.ndim == 2 and quantised in name:
            weight.data = weight.half().float()
    return oracle.eval()


@pytest.fixture
def only_config(tiny, tmp_path):
    shutil.copy(Path(tiny("llama"), "config.json"), tmp_path)
    return tmp_path


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle(only_config, tiny, is_zip):
    weights = load_oracle(tiny("llama")).state_dict()
    torch.save(weights, only_config / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert_loads(only_config, weights)


def test_an_engine_serves_sharded_pickles(only_config, tiny):
    oracle = load_oracle(tiny("llama"))
    weights = oracle.state_dict()
    homes = {name: f"pytorch_model-{at % 2}.bin" for at, name in enumerate(weights)}
    for file in set(homes.values()):
        torch.save({n: weights[n] for n in weights if homes[n] == file}, only_config / file)
    (only_config / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_serves(only_config, oracle)


def test_a_pickle_that_would_run_code_is_refused(only_config):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(only_config / "ran"),)

    torch.save({"lm_head.weight": MakesAFolder()}, only_config / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="mkdir"):
        configure(only_config)
    assert not (only_config / "ran").exists()
    (only_config / "pytorch_model.bin").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(CheckpointError, match="damaged"):
        configure(only_config)


@pytest.mark.parametrize(("kind", "named"), [("nvfp4", "modelopt_fp4"), ("fp8", None)])
def test_modelopts_checkpoints(kind, named):
    meant = load_file(MODELOPT / kind / "meant.safetensors")
    assert_loads(MODELOPT / kind, meant, quantization=named)


def quantise_with_bitsandbytes(model, folder, **options):
    """Gives transformers' own model for the saved checkpoint, with its weights unpacked."""
    scheme = BitsAndBytesConfig(load_in_4bit=True, **options)
    settings = dict(dtype=torch.float32, device_map="cpu", attn_implementation="eager")
    quantised = AutoModelForCausalLM.from_pretrained(model, quantization_config=scheme, **settings)
    quantised.save_pretrained(folder)
    return quantised.dequantize(torch.float32).eval()


@pytest.mark.parametrize(
    "options",
    [
        dict(bnb_4bit_quant_type="fp4"),
        dict(bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage="bfloat16"),
    ],
)
def test_bitsandbytes(options, tiny, tmp_path):
    oracle = quantise_with_bitsandbytes(tiny("llama"), tmp_path, **options)
    assert_loads(tmp_path, oracle.state_dict())


def test_an_engine_serves_bitsandbytes_by_a_gpus_flags(tiny, tmp_path):
    nested = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    oracle = quantise_with_bitsandbytes(tiny("llama"), tmp_path, **nested)
    flags = dict(quantization="bitsandbytes", load_format="bitsandbytes")
    assert_serves(tmp_path, as_exported(oracle, "_proj"), **flags)
    with pytest.raises(UnsupportedError, match=r"(?s)not quantised.*Corrected.*mxfp6"):
        configure(tiny("llama"), **flags)


def write_gguf(model, file, kind, add=lambda writer: None):
    """Write a checkpoint as llama.cpp's converter lays it out."""
    oracle = load_oracle(model)
    config = oracle.config
    writer = gguf.GGUFWriter(file, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], 3)
    for name, weight in oracle.state_dict().items():
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        own = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = table.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(stored, gguf.quantize(weight.numpy(), own), raw_dtype=own)
    add(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(("family", "kind"), [("llama", "Q4_0"), ("qwen3", "Q8_0")])
def test_gguf_matches_transformers_reader(family, kind, tmp_path):
    source = make_checkpoint(tmp_path / "source", family, intermediate_size=96)
    file = tmp_path / "model.gguf"
    write_gguf(source, file, gguf.GGMLQuantizationType[kind])
    settings = dict(config=checkpoint_of(source).config, dtype=torch.float32)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, **settings)
    Path(source, "model.safetensors").unlink()
    assert_loads(file, oracle.state_dict(), tokenizer=source)
    if family == "llama":
        assert_serves(file, as_exported(oracle, ""), tokenizer=source, quantization="gguf")
        with pytest.raises(ConfigError, match="--tokenizer"):
            configure(file)
        with pytest.raises(CheckpointError, match="epsilon"):
            configure(file, tokenizer=source, hf_overrides={"rms_norm_eps": 0.1})


def llama3_table(factor):
    """The divisor of each of a tiny Llama 3's frequencies, by Meta's formula."""
    turns = 32 * 10000.0 ** -(np.arange(8) / 8) / (2 * np.pi)
    kept = np.clip((turns - 1) / (4 - 1), 0, 1)
    table = (1 / ((1 - kept) / factor + kept)).astype(np.float32)
    return lambda writer: writer.add_tensor("rope_freqs.weight", table)


@pytest.mark.parametrize(
    ("family", "add", "named"),
    [
        ("llama-3", llama3_table(4), None),
        ("llama-3", llama3_table(8), "rope_freqs.weight for a factor of 8"),
        ("llama-3", lambda writer: None, "no rope_freqs.weight"),
        ("llama", llama3_table(4), "rope_freqs.weight for a factor of 4"),
        ("llama", lambda writer: writer.add_rope_dimension_count(8), "dimension_count"),
        ("llama", lambda writer: writer.add_sliding_window(8), "sliding_window"),
        ("llama", lambda writer: writer.add_causal_attention(False), "causal"),
        ("llama", lambda writer: writer.add_rope_scaling_attn_factors(2.0), "attn_factor"),
    ],
)
def test_a_gguf_is_computed_as_it_says_or_else_refused(family, add, named, tmp_path):
    source, file = make_checkpoint(tmp_path / "source", family), tmp_path / "model.gguf"
    write_gguf(source, file, gguf.GGMLQuantizationType.F32, add)
    if named is None:
        assert_serves(file, load_oracle(source), tokenizer=source)
        return
    with pytest.raises(CheckpointError, match=named):
        configure(file, tokenizer=source)
