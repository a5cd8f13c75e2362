"""A small copy has each kind of the model's layers, and few more."""

import pytest
from transformers import AutoConfig

from tests.families import decoder_families, tiny_config
from vllm_qaic.models.measure import measure
from vllm_qaic.models.small_copy import MOST_WEIGHTS, VOCABULARY, small_copy


def kinds(info):
    return {*info.attention_layers}, bool(info.recurrent_layers), info.size.experts


def test_every_family_has_one():
    for name, family in decoder_families().items():
        config = tiny_config(family)
        assert kinds(measure(small_copy(config, "generate"))) == kinds(measure(config)), name


@pytest.mark.parametrize(
    ("model_type", "layers"),
    [("llama", 1), ("gemma3_text", 2), ("deepseek_v3", 2), ("qwen3_next", 2), ("gpt_oss", 2)],
)
def test_a_large_model_keeps_its_attention_and_one_layer_of_each_kind(model_type, layers):
    config = AutoConfig.for_model(model_type)
    small = small_copy(config, "generate")
    whole, copy = measure(config), measure(small)
    assert small.num_hidden_layers == layers and kinds(copy) == kinds(whole)
    assert (copy.size.hidden_size, copy.size.heads) == (whole.size.hidden_size, whole.size.heads)
    assert copy.size.vocab_size == VOCABULARY and copy.size.matmul_weights <= 1.2 * MOST_WEIGHTS


def test_each_stage_gets_a_layer_with_attention():
    assert measure(small_copy(AutoConfig.for_model("qwen3_next"), "generate", 4)).size.layers == 4
