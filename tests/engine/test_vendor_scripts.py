"""The arguments and calls of the vendor's two vision examples, on tiny checkpoints."""

import contextlib
import copy
import dataclasses
import os
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from vllm import LLM, EngineArgs, SamplingParams

from tests.families import randomise
from tests.models.vision import ALL_VISION_FAMILIES, Oracle, picture, prompt

CONTEXT = 4096
PATCH_SIZES = {"llava": 14, "qwen2_5_vl": 14, "qwen3_vl": 16}
NO_OTHER_MEDIA = {"video": 0, "audio": 0}
PIXELS = {"min_pixels": 28 * 28, "max_pixels": 1280 * 28 * 28, "fps": 1}
LANGUAGE = dict(
    enable_mm_embeds=True, quantization="mxfp6", kv_cache_dtype="mxint8", max_num_seqs=4
)
VISION = dict(runner="pooling", async_scheduling=False)
PARAMS = SamplingParams(temperature=0, max_tokens=3, logprobs=5, allowed_token_ids=[*range(3, 259)])
# Of MXFP6 weights and an MXINT8 cache, on a tiny model's large weights.
ROUNDING = 1.5


def checkpoint(folder, kind, byte_tokenizer):
    """The examples count in pixels, so patches and the context have the real models' sizes."""
    tokenizer = hf.AutoTokenizer.from_pretrained(
        byte_tokenizer, extra_special_tokens=ALL_VISION_FAMILIES[kind].tokens
    )
    config, processor = ALL_VISION_FAMILIES[kind].make(tokenizer)
    config.text_config.max_position_embeddings = CONTEXT
    config.text_config.num_hidden_layers = 2
    config.text_config.layer_types = ["full_attention"] * 2
    patch = config.vision_config.patch_size = PATCH_SIZES[kind]
    if kind == "llava":
        side = config.vision_config.image_size = 12 * patch
        processor.patch_size = patch
        processor.image_processor = hf.CLIPImageProcessor(
            size={"shortest_edge": side}, crop_size=dict(height=side, width=side)
        )
    else:
        config.vision_config.window_size = 8 * patch
        processor.image_processor.patch_size = patch
    randomise(hf.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@contextlib.contextmanager
def started(arguments, device, **more):
    arguments = copy.deepcopy(arguments) | more
    arguments["additional_config"]["device_group"] = [device]
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        llm = LLM(**arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def carried(vision, requests, images=0):
    """The requests with vectors in place of their images. Qwen's get a row of -1s an image."""
    grid = torch.tensor([[-1, -1, -1]] * images)
    for request, output in zip(
        requests, vision.encode(requests, pooling_task="embed"), strict=True
    ):
        vectors = output.outputs.data
        data = {"image_embeds": vectors, "image_grid_thw": grid} if images else vectors
        yield request | {"multi_modal_data": {"image": data}}


def assert_sees(language, requests, seen, oracle):
    """Each answer is that to the images in `seen`: exactly in this engine, nearly in the oracle."""
    answers = language.generate(list(requests), PARAMS)
    for given, answer, direct in zip(seen, answers, language.generate(seen, PARAMS), strict=True):
        oracle.check(given, answer, ROUNDING)
        np.testing.assert_allclose(
            *(result.outputs[0].cumulative_logprob for result in (answer, direct)), atol=1e-3
        )


def resized(image, height, width):
    return image.resize((width, height), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
def test_the_example_with_one_image(kind, tmp_path, byte_tokenizer):
    model, is_qwen = checkpoint(tmp_path, kind, byte_tokenizer), "qwen" in kind
    keys = {"prefill_seq_len": 128, "split_model_io": True}
    arguments = dict(
        model=model,
        max_model_len=CONTEXT,
        enable_prefix_caching=False,
        limit_mm_per_prompt={"image": 1} | NO_OTHER_MEDIA,
        additional_config={"override_qaic_config": keys},
        seed=0,
        mm_processor_cache_gb=4,
    )
    images = seen = [picture(300, 500), picture(500, 900)]
    if is_qwen:
        keys |= {"height": [364, 512], "width": [532, 910]}
        arguments["mm_processor_kwargs"] = PIXELS
        seen = [resized(images[0], 364, 532), resized(images[1], 504, 896)]
    requests = [
        {
            "prompt": prompt(kind, "See ", image)["prompt"],
            "multi_modal_data": {"image": image},
            "multi_modal_uuids": {"image": f"uuid_{index}"},
        }
        for index, image in enumerate(images)
    ]
    oracle = Oracle(model, **dict(min_pixels=784, max_pixels=1280 * 784) if is_qwen else {})
    with (
        # Each image has more tokens than a step.
        started(arguments, 1, **LANGUAGE, max_num_batched_tokens=128) as language,
        started(arguments, 0, **VISION, max_num_seqs=4) as vision,
    ):
        with pytest.raises(ValueError, match="keeps no images"):
            vision.encode(requests[0] | {"multi_modal_data": {"image": None}}, pooling_task="embed")
        seen = [prompt(kind, "See ", image) for image in seen]
        assert_sees(language, carried(vision, requests, int(is_qwen)), seen, oracle)
        text = {"prompt": "Only text."}
        oracle.check(text, language.generate(text, PARAMS)[0], ROUNDING)


def test_the_example_with_several_images(tmp_path, byte_tokenizer):
    kind = "qwen3_vl"
    model = checkpoint(tmp_path, kind, byte_tokenizer)
    keys = {"prefill_seq_len": 128, "height": [354, 512], "width": [536, 910]}
    keys |= {"use_onnx_subfunctions": False, "split_model_io": True}
    engine_args = EngineArgs(
        model=model,
        max_model_len=CONTEXT,
        enable_prefix_caching=False,
        mm_processor_kwargs=PIXELS,
        limit_mm_per_prompt={"image": 2} | NO_OTHER_MEDIA,
        additional_config={"override_qaic_config": keys},
    )
    arguments = dataclasses.asdict(engine_args) | {"seed": 0}
    del arguments["compilation_config"]
    first, second, large = picture(300, 500), picture(360, 480), picture(500, 900)
    requests = [prompt(kind, first, second, "Compare.")]
    seen = [prompt(kind, resized(first, 352, 544), resized(second, 352, 544), "Compare.")]
    with (
        started(arguments, 1, **LANGUAGE) as language,
        started(arguments, 0, **VISION, max_num_seqs=1) as vision,
    ):
        oracle = Oracle(model, min_pixels=784, max_pixels=1280 * 784)
        assert_sees(language, carried(vision, requests, 2), seen, oracle)
        # The vendor's plugin, too, needs a prompt's images to have one size.
        with pytest.raises(ValueError, match="give image_grid_thw"):
            language.generate([*carried(vision, [prompt(kind, first, large)], 2)], PARAMS)
