"""The text model within a multimodal checkpoint, against that checkpoint in transformers."""

import pytest
import transformers
from peft import PeftModel
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tests.adapters import make_adapter
from tests.checkpoints.edits import configure
from tests.devices import backend_for, tiny_spec
from tests.engines import assert_logprobs_match, engine, generate
from tests.families import FAMILIES, Family, random_tokens, randomise, tiny_config
from tests.models.vision import ALL_VISION_FAMILIES
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.frontend.trial import require_agreement
from vllm_qaic.models.architectures import WRAPPER_TYPES

SMALL = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
QWEN_VISION = dict(depth=1, hidden_size=32, num_heads=2, out_hidden_size=64)
EXPERTS = dict(
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=32,
)
WRAPPERS = {
    "qwen3_5": ("qwen3.5", QWEN_VISION),
    "mistral3": ("mistral", SMALL | dict(model_type="pixtral", head_dim=16, image_size=28)),
    "qwen3_5_moe": (
        Family("", "qwen3_5_moe_text", config=FAMILIES["qwen3.5"].config | EXPERTS),
        QWEN_VISION,
    ),
    "llava_next": ("llama", SMALL | dict(model_type="clip_vision_model", image_size=32)),
}


def config_class(kind):
    """An engine puts some classes of vLLM's own into AutoConfig."""
    return getattr(transformers, CONFIG_MAPPING_NAMES[kind])


def load(model):
    kind = transformers.PreTrainedConfig.get_config_dict(model)[0]["model_type"]
    config = config_class(kind).from_pretrained(model)
    return AutoModelForImageTextToText.from_pretrained(model, config=config).eval()


def make_wrapper(folder, kind):
    family, vision = WRAPPERS[kind]
    text = tiny_config(family).to_dict()
    config = config_class(kind)(text_config=text, vision_config=vision, tie_word_embeddings=False)
    randomise(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return str(folder)


def test_every_listed_wrapper_is_tested():
    assert {*WRAPPERS, *ALL_VISION_FAMILIES} > WRAPPER_TYPES


@pytest.mark.parametrize("kind", WRAPPERS)
def test_it_is_served_with_an_adapter_that_was_trained_on_the_whole(kind, tmp_path):
    model = make_wrapper(tmp_path / "model", kind)
    lora = make_adapter(tmp_path / "lora", load(model), r=4, target_modules="all-linear")
    prompts = [random_tokens(20), random_tokens(19)]
    with engine(model, language_model_only=True, enable_lora=True) as llm:
        plain, adapted = generate(llm, prompts, loras=[None, lora], max_tokens=3, logprobs=-1)
    assert_logprobs_match(plain, load(model))
    assert_logprobs_match(adapted, PeftModel.from_pretrained(load(model), lora.lora_path).eval())


def test_yarn_reaches_the_text_model(tmp_path):
    model, yarn = make_wrapper(tmp_path, "qwen3_5"), dict(rope_type="yarn", factor=2.0)
    saved = configure(model).model_config.hf_text_config.rope_parameters
    for overrides in (dict(rope_scaling=yarn), dict(text_config=dict(rope_parameters=yarn))):
        rope = configure(model, hf_overrides=overrides).model_config.hf_text_config.rope_parameters
        assert rope.items() >= (saved | yarn).items()


def test_a_wrapper_that_computes_otherwise_than_its_text_model_is_refused(
    tmp_path, store, monkeypatch
):
    """Some wrappers have left out a scale that their text model applies to its logits."""
    wrapper = transformers.LlavaNextForConditionalGeneration
    stock = wrapper.forward

    def scaled(self, **inputs):
        result = stock(self, **inputs)
        result.logits *= 4
        return result

    config = AutoConfig.from_pretrained(make_wrapper(tmp_path, "llava_next"))
    monkeypatch.setattr(wrapper, "forward", scaled)
    with pytest.raises(UnsupportedError, match=r"'llava_next'.*differ from transformers"):
        require_agreement(config, "generate", backend_for("sim", tiny_spec()).info(), store)
