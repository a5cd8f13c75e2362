"""A field that a library adds to its configs fails here, until somebody decides what it means."""

import dataclasses
import inspect
import re
import typing

import peft
import pytest
import transformers
from compressed_tensors import quantization
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, models
from sentence_transformers.base.model import BaseModel
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters
from vllm.model_executor.layers.rotary_embedding.yarn_scaling_rope import YaRNScalingRotaryEmbedding

from vllm_qaic.features.lora import peft as lora
from vllm_qaic.features.pooling import colbert, saved_model
from vllm_qaic.models import quant_config, rope_config


def parameters(function, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD):
    return {name for name, p in inspect.signature(function).parameters.items() if p.kind is kind}


@pytest.mark.parametrize(
    ("method", "config"),
    [
        ("awq", transformers.AwqConfig()),
        ("gptq", transformers.GPTQConfig(bits=4)),
        ("fp8", transformers.FineGrainedFP8Config()),
        ("mxfp4", transformers.Mxfp4Config()),
    ],
)
def test_quantisation(method, config):
    fields = quant_config.SCHEME_FIELDS[method]
    assert parameters(type(config)) | {*config.to_dict()} <= fields.names
    fields.check(config.to_dict(), "The default")


def test_compressed_tensors():
    known = quant_config.SCHEME_FIELDS["compressed-tensors"].names
    assert parameters(transformers.CompressedTensorsConfig) <= known
    assert {*quantization.QuantizationConfig.model_fields} <= known
    assert {*quantization.QuantizationScheme.model_fields} <= quant_config.GROUP_FIELDS.names
    assert {*quantization.QuantizationArgs.model_fields} <= quant_config.WEIGHT_FIELDS.names


def test_rope():
    known = " ".join([rope_config.COMMON_FIELDS, *rope_config.FIELDS_BY_TYPE.values()]).split()
    assert {*RopeParameters.__annotations__} <= {*known}
    assert {*ROPE_INIT_FUNCTIONS} <= {*rope_config.FIELDS_BY_TYPE}
    in_vllm = parameters(YaRNScalingRotaryEmbedding, inspect.Parameter.KEYWORD_ONLY)
    assert in_vllm and in_vllm <= {*rope_config.FIELDS_BY_TYPE["yarn"].split()}


def test_peft():
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= lora.FIELDS.names
    lora.FIELDS.check(peft.LoraConfig().to_dict(), "The default")
    _, starts = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])
    refused = {*typing.get_args(starts)} - {*lora.FIELDS.limited["init_lora_weights"]}
    assert {start.partition("_")[0] for start in refused} == {
        *("olora", "pissa", "corda", "astra", "loftq")
    }


def test_sentence_transformers():
    for kind in ("Transformer", "Pooling", "Dense", "Normalize"):
        assert {*getattr(models, kind).config_keys} <= saved_model.FIELDS[kind].names
    owners = (BaseModel, SentenceTransformer, CrossEncoder)
    readers = "".join(inspect.getsource(owner._parse_model_config) for owner in owners)
    read = {*re.findall(r'model_config(?:\.get\(|\[)"(\w+)"', readers)}
    assert "truncate_dim" in read and read <= saved_model.FIELDS["model"].names


def test_late_interaction():
    assert {*MultiVectorMask.config_keys} <= saved_model._LATE_FIELDS["MultiVectorMask"].names
    reader = inspect.getsource(MultiVectorEncoder._parse_model_config)
    read = {*re.findall(r'model_config\.get\(\s*"(\w+)"', reader)}
    general = {"prompts", "model_type", "similarity_fn_name", "truncate_dim"}
    assert "skiplist_words" in read and read <= general | {*colbert.PYLATE_FIELDS.split()}
