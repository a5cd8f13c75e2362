"""Vision-language engines, against transformers."""

import functools
import json
import os
import shutil

import numpy as np
import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file, save_file
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.adapters import make_adapter
from tests.engines import ONE_PROCESS, TINY_ENGINE, engine, keys
from tests.families import TOLERANCE, round_linears
from tests.heads.heads import eagle3_for
from tests.models.vision import (
    ALL_VISION_FAMILIES,
    CONTEXT,
    LONG_CONTEXT,
    VISION_FAMILIES,
    Oracle,
    make_vision_model,
    picture,
    prompt,
    video,
)
from vllm_qaic.errors import ConfigError, QaicCompilationComplete, QaicError
from vllm_qaic.models.vision_types import VISION_TYPES

SETTINGS = dict(skip_tokenizer_init=False, max_model_len=CONTEXT)
# The ids from 259 on stand for images, and transformers would look for one more.
TEXT_ONLY = dict(temperature=0, max_tokens=4, ignore_eos=True, allowed_token_ids=[*range(3, 259)])
PARAMS = SamplingParams(logprobs=-1, **TEXT_ONLY)
WIDE, TALL, OTHER = picture(24, 48), picture(40, 16), picture(24, 48, seed=1)
SIZES = dict(mm_processor_kwargs=dict(max_pixels=64 * 64))
ON_THE_STAND_IN = VISION_FAMILIES if "VISION_FAMILIES" in os.environ else ["qwen3_vl"]


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory, byte_tokenizer):
    return functools.cache(
        lambda kind: make_vision_model(tmp_path_factory.mktemp(kind), kind, byte_tokenizer)
    )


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
    assert len(config.qaic_plan.encoder.spec.shapes) == count
    assert any("fewer sizes in height and width" in line for line in logged()) == (count > 10)


def test_every_listed_architecture_has_a_family():
    assert {kind.partition("-")[0] for kind in ALL_VISION_FAMILIES} == set(VISION_TYPES)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, name) for kind in VISION_FAMILIES for name in ("sim", "reference")),
        *((kind, "card") for kind in ON_THE_STAND_IN),
    ],
)
def test_family_matches_transformers(kind, name, vision_model, exact_sdk):
    oracle, ask = Oracle(vision_model(kind)), functools.partial(prompt, kind)
    environ = exact_sdk.environ | {"VLLM_QAIC_BACKEND": name}
    settings = SETTINGS | (SIZES if "qwen" in kind else {})
    if kind.startswith(("gemma4", "smolvlm")):
        settings["max_model_len"] = LONG_CONTEXT
    with engine(vision_model(kind), environ, **settings) as llm:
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
        if kind == "smolvlm":
            run(llm, oracle, [ask("See", video(3, 24, 40, fps=0.02), "."), ask(video(1, 16, 16))])
        elif kind.startswith("qwen"):
            short = video(3, 16, 32)
            # In Qwen2.5-VL its time then runs ahead of its tokens.
            slow = ask(short, "?") | dict(mm_processor_kwargs=dict(fps=0.35))
            run(
                llm,
                oracle,
                [ask("See", video(6, 24, 24), "."), ask(TALL, short, "and", WIDE), slow],
            )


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


@pytest.mark.parametrize("method", [None, "ngram", "eagle3"])
def test_with_the_other_features(method, vision_model, tmp_path):
    model, ask = vision_model("qwen2_vl"), functools.partial(prompt, "qwen2_vl")
    plain, adapted = Oracle(model), Oracle(model)
    lora = make_adapter(tmp_path, Oracle(model).lm, r=4, target_modules=["q_proj", "down_proj"])
    adapted.lm = PeftModel.from_pretrained(adapted.lm, lora.lora_path)
    settings = keys(comp_ctx_lengths_decode=[24], aic_include_sampler=True) | SIZES
    if method:
        more = dict(prompt_lookup_max=1)
        if method == "eagle3":
            more = dict(model=eagle3_for(model, tmp_path / "head"))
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
        for bad in (vectors.long(), vectors.cfloat(), vectors * 1e9):
            with pytest.raises(VLLMValidationError, match="floating-point"):
                language.generate(carrying(bad), PARAMS)
        for bad in (vectors[..., :0, :], vectors.to_sparse(), vectors.to("meta")):
            with pytest.raises(ValueError, match=r"empty tensor|0 vectors|dense"):
                language.generate(carrying(bad), PARAMS)
        for good in (vectors, vectors.clone().requires_grad_()):
            Oracle(vision_model(kind)).check(given, language.generate(carrying(good), PARAMS)[0])


@pytest.mark.parametrize(
    ("name", "kv_cache_dtype", "tolerance"),
    # The oracle rounds the weights. It rounds neither the KV cache nor the simulator's activations.
    [("reference", "auto", TOLERANCE), ("reference", "mxint8", 0.3), ("sim", "mxint8", 0.3)],
)
def test_with_mxfp6_and_mxint8(vision_model, name, kv_cache_dtype, tolerance):
    given, oracle = prompt("llava", "See ", WIDE), Oracle(vision_model("llava"))
    round_linears(oracle.lm.get_decoder(), oracle.lm.lm_head)
    formats = dict(quantization="mxfp6", kv_cache_dtype=kv_cache_dtype)
    with engine(vision_model("llava"), {"VLLM_QAIC_BACKEND": name}, **SETTINGS | formats) as llm:
        (result,) = llm.generate(given, PARAMS)
    oracle.check(given, result, tolerance)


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
        ("llava", dict(limit_mm_per_prompt={"video": 1}), "video"),
        ("qwen2_vl", dict(limit_mm_per_prompt={"video": 1}, runner="pooling"), "video"),
        ("mistral3", keys(height=10**4, width=8), "longest_edge"),
        ("mistral3", dict(enable_mm_embeds=True), "enable_mm_embeds"),
        ("qwen2_vl", dict(mm_processor_kwargs={"max_pixels": 10**9}), "max_pixels"),
        ("qwen2_vl", keys(encoder_ctx_len=5), "encoder_ctx_len"),
        ("llava", keys(pooling_method="mean") | dict(runner="pooling"), "pooling_method"),
        ("llava", keys(kv_offload=False), "kv_offload"),
    ],
)
def test_a_bad_setting_is_named(kind, arguments, named, vision_model):
    with pytest.raises(ConfigError, match=named):
        EngineArgs(vision_model(kind), **arguments).create_engine_config()


def test_a_bad_video_is_refused_and_leaves_the_engine_right(vision_model, monkeypatch):
    model, ask = vision_model("qwen2_5_vl"), functools.partial(prompt, "qwen2_5_vl")
    good = ask(WIDE, video(4, 16, 32), "?")
    monkeypatch.setattr("vllm_qaic.features.multimodal.batchers.MAX_VIDEO_FRAMES", 4)

    def carrying(frames):
        return good | {"multi_modal_data": {"image": WIDE, "video": frames}}

    def processed(given, **options):
        return given | dict(mm_processor_kwargs=options)

    def timed(fps):
        return ask(video(4, 16, 32, fps))

    large = dict(size=dict(shortest_edge=64, longest_edge=10**6))
    with engine(model, **SETTINGS | SIZES) as llm:
        for bad, reason in [
            (ask(WIDE, video(6, 16, 32)), "6 frames"),
            (ask(video(2, 16, 32), video(2, 16, 32)), "At most 1 video"),
            (processed(ask(video(2, 72, 72)), **large), "max_pixels"),
            (timed(0.01), "reaches position"),
            (timed(-1.0), "fps"),
            (timed(1e-30), "fps"),
            (carrying(np.full((2, 16, 32, 3), np.nan, np.float32)), None),
            (carrying(np.zeros((0, 16, 32, 3), np.uint8)), "no frames|metadata is required"),
            (carrying(np.zeros((2, 1, 999, 3), np.uint8)), None),
            (carrying([None]), "uuid"),
        ]:
            with pytest.raises((VLLMValidationError, ValueError), match=reason):
                llm.generate(bad, PARAMS)
        run(llm, Oracle(model), [good])


def without_processor(folder):
    (folder / "processor_config.json").unlink()


def without_encoder(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({n: t for n, t in tensors.items() if "vision" not in n}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (dict(language_model_only=True), None),
        (dict(limit_mm_per_prompt={"image": 0}), None),
        (dict(skip_tokenizer_init=True), "skip_tokenizer_init"),
    ],
)
def test_the_text_model_is_served_if_the_user_asks(arguments, reason, vision_model, logged):
    config = EngineArgs(vision_model("mistral3"), **SETTINGS | arguments).create_engine_config()
    assert config.qaic_media is None and not config.qaic_plan.spec.inputs
    assert config.model_config.multimodal_config.get_limit_per_prompt("image") == 0
    notes = [line for line in logged() if "for text only" in line]
    assert [reason in note for note in notes] == ([True] if reason else [])


def with_a_broken_processor(folder):
    file = folder / "processor_config.json"
    config = json.loads(file.read_text())
    config["image_processor"]["image_mean"] = [0.5, 0.5]
    file.write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("arguments", "edit", "reason"),
    [
        (dict(spec_method="draft_model", spec_tokens=2), None, "draft model"),
        (keys(num_cores=16), None, "num_cores"),
        (dict(mm_processor_kwargs=dict(size=dict(longest_edge=10**5))), None, "longest_edge"),
        ({}, without_processor, "image processor"),
        ({}, with_a_broken_processor, "processor for the images"),
        ({}, without_encoder, "missing"),
    ],
)
def test_anything_else_that_rules_images_out_is_an_error(
    arguments, edit, reason, vision_model, tiny, exact_sdk, monkeypatch, tmp_path
):
    for name, value in exact_sdk.environ.items():
        monkeypatch.setenv(name, value)
    model = shutil.copytree(vision_model("mistral3"), tmp_path / "model")
    if edit:
        edit(model)
    if "spec_method" in arguments:
        arguments = arguments | dict(spec_model=tiny("llama"))
    with pytest.raises(QaicError, match=f"{reason}.*set language_model_only"):
        EngineArgs(str(model), **SETTINGS | arguments).create_engine_config()
    text_alone = SETTINGS | arguments | dict(language_model_only=True)
    assert EngineArgs(str(model), **text_alone).create_engine_config().qaic_media is None


def test_adapters_leave_the_images_on(vision_model):
    config = EngineArgs(vision_model("mistral3"), enable_lora=True, **SETTINGS)
    assert config.create_engine_config().qaic_plan.encoder


def test_a_program_for_text_alone_needs_no_flag(vision_model):
    model, given = vision_model("mistral3"), prompt("mistral3", "Only text.")
    text_alone = SETTINGS | keys(compile_only=True) | dict(language_model_only=True)
    with pytest.raises(QaicCompilationComplete) as done:
        EngineArgs(model, **TINY_ENGINE | text_alone).create_engine_config()
    with engine(model, **SETTINGS | keys(qpc_path=done.value.folder)) as llm:
        run(llm, Oracle(model), [given])


def test_an_image_within_a_hit_that_is_computed_again(vision_model):
    """A hybrid loses the state of a block that ends among drafts, so its hit is cut short."""
    model, ask = vision_model("qwen3_5"), functools.partial(prompt, "qwen3_5")
    drafts = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_max=1)
    settings = SETTINGS | SIZES | keys(adaptive_speculation=False)
    one_token = SamplingParams(**TEXT_ONLY | dict(max_tokens=20, allowed_token_ids=[68]))
    with engine(model, speculative_config=drafts, **settings) as llm:
        for start in range(4):
            parts = ("aaaaaaaaa" + "a" * start, picture(16, 16, seed=start), "a")
            (first,) = llm.generate(ask(*parts), one_token, use_tqdm=False)
            llm.llm_engine.reset_encoder_cache()
            run(llm, Oracle(model), [ask(*parts, first.outputs[0].text, "Well?")])


def test_a_hybrid_with_images_starts_under_priority_scheduling(vision_model):
    model = vision_model("qwen3_5")
    with engine(model, scheduling_policy="priority", **SETTINGS | SIZES) as llm:
        assert not llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
        run(llm, Oracle(model), [prompt("qwen3_5", "See ", WIDE, "?")])


def test_an_encoder_that_overflows_fails_its_request(vision_model, tmp_path):
    model = shutil.copytree(vision_model("llava"), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors[next(name for name in tensors if "patch_embedding.weight" in name)].fill_(3e38)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    given, text = prompt("llava", "See ", WIDE), prompt("llava", "Only text.")
    with engine(str(model), **SETTINGS) as llm:
        assert "overflowed" in llm.generate(given, PARAMS)[0].outputs[0].stop_reason
        run(llm, Oracle(str(model)), [text])
    with (
        engine(str(model), runner="pooling", **SETTINGS) as llm,
        pytest.raises(VLLMValidationError, match="overflowed"),
    ):
        llm.encode([given], pooling_task="embed")


def test_the_list_of_overflows_reaches_the_encoder(vision_model, logged, tmp_path):
    model = shutil.copytree(vision_model("llava"), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    for name, tensor in tensors.items():
        if "layers.0" in name and name.endswith(("fc2.weight", "down_proj.weight")):
            tensor *= 5e4
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    environ, file = ONE_PROCESS | {"VLLM_QAIC_BACKEND": "reference"}, tmp_path / "float32.yaml"

    def lists_logged(**more):
        before = len(logged())
        with engine(str(model), environ, **SETTINGS | keys(reference_fp16=True, **more)) as llm:
            llm.generate(prompt("llava", "See ", WIDE), PARAMS, use_tqdm=False)
        return [line.partition("\n")[2] for line in logged()[before:] if "overflow fp16" in line]

    file.write_text(lists_logged()[-1])
    (listed,) = yaml.safe_load(file.read_text()).values()
    assert {name.startswith("encoder:") for name in listed} == {True, False}
    assert lists_logged(node_precision_info=str(file)) == []


def test_video_that_cannot_be_had_is_refused_and_costs_no_images(vision_model):
    limits = dict(limit_mm_per_prompt={"image": 4, "video": 1})
    with pytest.raises(ConfigError, match="cannot take video"):
        EngineArgs(str(vision_model("mistral3")), **SETTINGS | limits).create_engine_config()


def test_smolvlm_matches_transformers():
    model, size = "HuggingFaceTB/SmolVLM-256M-Instruct", dict(size={"longest_edge": 512})
    given = prompt("idefics3", "<|im_start|>User:", picture(300, 400), "What is it?\nAssistant:")
    with engine(
        model, skip_tokenizer_init=False, max_model_len=256, mm_processor_kwargs=size
    ) as llm:
        (result,) = llm.generate(given, SamplingParams(temperature=0, max_tokens=4, logprobs=50))
    Oracle(model, **size).check(given, result, tolerance=5e-3)
