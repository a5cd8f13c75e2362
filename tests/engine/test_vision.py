"""Vision-language engines, against transformers."""

import functools

import pytest
import torch
from peft import PeftModel
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.adapters import make_adapter
from tests.engines import engine
from tests.families import SMOLLM
from tests.models.vision import CONTEXT, VISION_FAMILIES, Oracle, make_vision_model, picture, prompt
from vllm_qaic.errors import ConfigError
from vllm_qaic.models.vision_types import VISION_TYPES

SETTINGS = dict(skip_tokenizer_init=False, max_model_len=CONTEXT)
# The ids from 259 on stand for images, and transformers would look for one more.
TEXT_ONLY = dict(temperature=0, max_tokens=4, ignore_eos=True, allowed_token_ids=[*range(3, 259)])
PARAMS = SamplingParams(logprobs=-1, **TEXT_ONLY)
WIDE, TALL, OTHER = picture(24, 48), picture(40, 16), picture(24, 48, seed=1)
SIZES = dict(mm_processor_kwargs=dict(max_pixels=64 * 64))


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory, byte_tokenizer):
    return functools.cache(
        lambda kind: make_vision_model(tmp_path_factory.mktemp(kind), kind, byte_tokenizer)
    )


def keys(**overrides):
    return dict(additional_config={"override_qaic_config": overrides})


def run(llm, oracle, prompts, **more):
    results = llm.generate(prompts, PARAMS, use_tqdm=False, **more)
    for given, result in zip(prompts, results, strict=True):
        oracle.check(given, result)
    return results


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        (dict(mm_processor_kwargs=dict(max_pixels=4096 * 8 * 8)), 7),
        (dict(height=[8 * n for n in range(1, 12)], width=[16] * 11), 11),
    ],
)
def test_only_listed_sizes_give_a_tower_more_than_ten_shapes(
    vision_model, logged, overrides, count
):
    config = EngineArgs(
        vision_model("qwen2_vl"), **SETTINGS, **keys(**overrides)
    ).create_engine_config()
    assert len(config.qaic_plan.multimodal.encoder.spec.shapes) == count
    assert any("fewer sizes in height and width" in line for line in logged()) == (count > 10)


def test_every_listed_architecture_has_a_family():
    assert set(VISION_FAMILIES) == VISION_TYPES


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, name) for kind in VISION_FAMILIES for name in ("sim", "reference")),
        ("qwen3_vl", "card"),
    ],
)
def test_family_matches_transformers(kind, name, vision_model, exact_sdk):
    oracle, ask = Oracle(vision_model(kind)), functools.partial(prompt, kind)
    environ = exact_sdk.environ | {"VLLM_QAIC_BACKEND": name}
    with engine(vision_model(kind), environ, **SETTINGS | (SIZES if "qwen" in kind else {})) as llm:
        run(
            llm,
            oracle,
            [ask("Look: ", WIDE, " Well?"), ask("Only text."), ask(TALL, "or", WIDE, "?")],
        )
        # The first has its whole image cached, and the next only its vectors.
        prompts = [ask("Look: ", WIDE, " Well? And now?"), ask("Once again: ", WIDE, "!")]
        again, _, other = run(llm, oracle, [*prompts, ask("Look: ", OTHER, " Well?")])
        assert again.num_cached_tokens >= 16 and other.num_cached_tokens == 0
        assert llm.collective_rpc("items_encoded") == [3]


def test_the_encoder_on_a_chip_of_its_own(vision_model, exact_sdk):
    environ = exact_sdk.environ | {"VLLM_QAIC_BACKEND": "card"}
    chips = keys(device_group=[1], encoder_device_group=[3])
    with engine(vision_model("llava"), environ, **SETTINGS | chips) as llm:
        assert exact_sdk.held() == {1, 3}
        before = len(exact_sdk.events())
        run(llm, Oracle(vision_model("llava")), [prompt("llava", "See ", WIDE)])
        runs = [event for event in exact_sdk.events()[before:] if event["event"] == "run"]
        assert {(*event["chips"], "pixel_values" in event["shapes"]) for event in runs} == {
            (3, True),
            (1, False),
        }


@pytest.mark.parametrize("method", [None, "ngram", "suffix"])
def test_with_the_other_features(method, vision_model, tmp_path):
    model, ask = vision_model("qwen2_vl"), functools.partial(prompt, "qwen2_vl")
    plain, adapted = Oracle(model), Oracle(model)
    lora = make_adapter(tmp_path, Oracle(model).lm, r=4, target_modules=["q_proj", "down_proj"])
    adapted.lm = PeftModel.from_pretrained(adapted.lm, lora.lora_path)
    settings = keys(comp_ctx_lengths_decode=[24], aic_include_sampler=True) | SIZES
    if method:
        more = dict(prompt_lookup_max=1) if method == "ngram" else {}
        settings["speculative_config"] = dict(method=method, num_speculative_tokens=3, **more)
    with engine(model, enable_lora=True, **SETTINGS | settings) as llm:
        given = ask("abab", WIDE, "abababab")
        for oracle, used in ((adapted, lora), (plain, None), (adapted, lora)):
            run(llm, oracle, [given], lora_request=used)
        bound = SamplingParams(seed=0, structured_outputs=StructuredOutputsParams(regex="(ab){4}"))
        assert llm.generate(given, bound, use_tqdm=False)[0].outputs[0].text == "abababab"


@pytest.mark.parametrize("kind", ["llava", "qwen3_vl"])
def test_the_vendors_two_engines(kind, vision_model):
    settings = SETTINGS | (keys(height=[24, 40], width=[48, 16]) if "qwen" in kind else {})
    given = prompt(kind, "See ", WIDE, " and ", OTHER, ".")
    with engine(vision_model(kind), runner="pooling", **settings) as vision:
        vectors = vision.encode([given], pooling_task="embed", use_tqdm=False)[0].outputs.data
        with pytest.raises(VLLMValidationError, match="needs one"):
            vision.encode("Only text.", pooling_task="embed")

    def carrying(vectors):
        grid = dict(image_embeds=vectors, image_grid_thw=torch.full((2, 3), -1))
        return given | {"multi_modal_data": {"image": grid if "qwen" in kind else vectors}}

    with engine(vision_model(kind), enable_mm_embeds=True, **settings) as language:
        for bad in (vectors * torch.nan, vectors[..., :5]):
            with pytest.raises((VLLMValidationError, ValueError)):
                language.generate(carrying(bad), PARAMS)
        Oracle(vision_model(kind)).check(given, language.generate(carrying(vectors), PARAMS)[0])


def test_with_mxfp6_and_mxint8(vision_model):
    given, formats = (
        prompt("llava", "See ", WIDE),
        dict(quantization="mxfp6", kv_cache_dtype="mxint8"),
    )
    with engine(vision_model("llava"), **SETTINGS | formats) as llm:
        (result,) = llm.generate(given, PARAMS)
    Oracle(vision_model("llava")).check(given, result, tolerance=2)


def test_images_beyond_the_sizes_or_under_one_name_leave_the_engine_right(vision_model):
    with engine(vision_model("qwen2_vl"), **SETTINGS | SIZES) as llm:
        large = prompt("qwen2_vl", picture(72, 72))
        with pytest.raises(VLLMValidationError, match="max_pixels"):
            llm.generate(
                large | dict(mm_processor_kwargs=dict(max_pixels=10**6, min_pixels=256)), PARAMS
            )
        # The small one is enlarged to the checkpoint's min_pixels.
        run(llm, Oracle(vision_model("qwen2_vl")), [large, prompt("qwen2_vl", picture(16, 16))])
        for image in (WIDE, picture(48, 24), picture(56, 56)):
            named = prompt("qwen2_vl", image) | {"multi_modal_uuids": {"image": ["photo"]}}
            Oracle(vision_model("qwen2_vl")).check(named, llm.generate(named, PARAMS)[0])


@pytest.mark.parametrize(
    ("kind", "arguments", "named"),
    [
        ("llava", keys(height=64, width=64), "fixed"),
        ("qwen2_vl", keys(height=[64, 32], width=64), "same length"),
        ("qwen2_vl", dict(limit_mm_per_prompt={"video": 1}), "video"),
        ("qwen2_vl", dict(mm_processor_kwargs={"max_pixels": 10**9}), "max_pixels"),
        ("llava", dict(spec_method="draft_model", spec_model=SMOLLM, spec_tokens=2), "draft model"),
        ("qwen2_vl", keys(encoder_ctx_len=5), "encoder_ctx_len"),
        ("llava", keys(pooling_method="mean") | dict(runner="pooling"), "pooling_method"),
        ("llava", keys(kv_offload=False), "kv_offload"),
    ],
)
def test_a_bad_setting_is_named(kind, arguments, named, vision_model):
    with pytest.raises(ConfigError, match=named):
        EngineArgs(vision_model(kind), **arguments).create_engine_config()


def test_smolvlm_matches_transformers():
    model, size = "HuggingFaceTB/SmolVLM-256M-Instruct", dict(size={"longest_edge": 512})
    given = prompt("idefics3", "<|im_start|>User:", picture(300, 400), "What is it?\nAssistant:")
    with engine(
        model, skip_tokenizer_init=False, max_model_len=256, mm_processor_kwargs=size
    ) as llm:
        (result,) = llm.generate(given, SamplingParams(temperature=0, max_tokens=4, logprobs=50))
    Oracle(model, **size).check(given, result, tolerance=5e-3)
