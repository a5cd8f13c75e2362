import numpy as np
import pytest
import torch
from transformers import Mistral3Config
from vllm import EngineArgs

from tests.devices import checkpoint_of, decode_logprobs, open_device, tiny_spec
from tests.engines import assert_logprobs_match, engine, generate
from tests.families import oracle_logprobs, random_tokens
from tests.models.quantisers import QUANTISERS
from vllm_qaic.checkpoints.lazy import read
from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError
from vllm_qaic.models.quant_config import scheme_of


@pytest.mark.parametrize("kind", QUANTISERS)
def test_weights_unpack_to_what_their_quantiser_meant(kind, tmp_path):
    model, oracle = QUANTISERS[kind](tmp_path)
    loaded = checkpoint_of(model).load().state_dict()
    for name, weight in oracle.state_dict().items():
        torch.testing.assert_close(read(loaded[name]), weight)


@pytest.mark.parametrize(("kind", "named"), [("awq", "awq"), ("w4a16", None), ("mxfp4", None)])
def test_an_engine_serves_them(kind, named, tmp_path):
    model, oracle = QUANTISERS[kind](tmp_path)
    with engine(model, quantization=named) as llm:
        (result,) = generate(llm, [random_tokens(20)], max_tokens=3, logprobs=-1)
    assert_logprobs_match(result, oracle)


def test_mxfp6_goes_on_top(tmp_path, store):
    model, oracle = QUANTISERS["gptq"](tmp_path)
    config = EngineArgs(model, quantization="mxfp6").create_engine_config()
    assert config.qaic_plan.spec.formats.mxfp6
    tokens, spec = random_tokens(20), tiny_spec(mxfp6=True)
    packed, plain = (
        decode_logprobs(open_device(folder, store, spec), 0, tokens, 20)
        for folder in (model, str(tmp_path / "meant"))
    )
    np.testing.assert_array_equal(packed, plain)
    assert abs(packed - oracle_logprobs(oracle, tokens)[-1]).max() > 0.01


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        (dict(quant_method="bitsandbytes", load_in_8bit=True), "load_in_8bit"),
        (dict(quant_method="quark"), "quark"),
        (dict(quant_method="awq", version="gemv"), "gemv"),
        (dict(quant_method="gptq", bits=3), "bits=3"),
        (dict(quant_method="gptq", bits=4, rotation="hadamard"), "rotation"),
        (dict(quant_method="gptq", bits=4, dynamic={".*": dict(bits=3)}), "bits=3"),
        (dict(quant_method="awq", zero_point=False), "zero_point"),
        (dict(quant_method="fp8", expert_dtype="fp4"), "expert_dtype"),
        (dict(quant_method="compressed-tensors", sparsity_config=dict(format="x")), "sparsity"),
    ],
)
def test_other_schemes_are_refused_by_name(scheme, named, tiny):
    with pytest.raises(UnsupportedError, match=named):
        overrides = {"quantization_config": scheme}
        EngineArgs(tiny("llama"), hf_overrides=overrides).create_engine_config()


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("gptq", dict(bits=8), "scales has the shape"),
        ("awq", dict(group_size=64), "scales has the shape"),
        ("fp8-block", dict(weight_block_size=[32, 32]), "weight_scale_inv has the shape"),
        ("autogptq-zero-0", dict(desc_act=True), "g_idx"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_named(kind, change, named, tmp_path):
    checkpoint = checkpoint_of(QUANTISERS[kind](tmp_path)[0])
    checkpoint.config.quantization_config |= change
    with pytest.raises(CheckpointError, match=named):
        checkpoint.load()


def test_autorounds_fields_for_activations_are_accepted(tmp_path):
    model, oracle = QUANTISERS["gptq"](tmp_path)
    checkpoint = checkpoint_of(model)
    checkpoint.config.quantization_config |= dict(act_bits=16, act_dynamic=True, act_sym=True)
    name = "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(
        read(checkpoint.load().state_dict()[name]), oracle.state_dict()[name]
    )


def test_the_scheme_may_be_wherever_vllm_looks(tmp_path):
    model, oracle = QUANTISERS["w4a16"](tmp_path)
    checkpoint = checkpoint_of(model)
    scheme = checkpoint.config.compression_config = vars(checkpoint.config).pop(
        "quantization_config"
    )
    name = "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(
        read(checkpoint.load().state_dict()[name]), oracle.state_dict()[name]
    )
    assert scheme_of(Mistral3Config(text_config=dict(quantization_config=scheme))) == scheme


def test_a_method_that_the_checkpoint_does_not_have_is_refused(tiny):
    with pytest.raises(ConfigError, match="not quantised"):
        EngineArgs(tiny("llama"), quantization="awq").create_engine_config()
