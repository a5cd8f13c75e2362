"""Tiny random vision-language checkpoints with their processors, and transformers as the oracle."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from PIL import Image

from tests.families import TOLERANCE, randomise, tiny_config

CONTEXT = 128
_TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=2)
_TILES = _TOWER | dict(image_size=32, patch_size=4)
_QWEN = dict(depth=3, num_heads=2, patch_size=4)
_QWEN_PROMPT = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_IDEFICS_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
_IDEFICS_TOKENS += [f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)]


def _text(family, **changes):
    return tiny_config(family, max_position_embeddings=CONTEXT, **changes).to_dict()


def _idefics3(tokenizer):
    tokenizer.add_special_tokens({"additional_special_tokens": _IDEFICS_TOKENS})
    sizes = dict(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(hf.Idefics3ImageProcessor(**sizes), tokenizer, image_seq_len=4)
    ids = dict(image_token_id=tokenizer.convert_tokens_to_ids("<image>"), pad_token_id=0)
    config = hf.Idefics3Config(
        text_config=_text("llama"), vision_config=_TILES, scale_factor=4, **ids
    )
    return config, processor


def _llava(tokenizer):
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = hf.CLIPImageProcessor(size={"shortest_edge": 20}, crop_size=dict(height=20, width=20))
    processor = hf.LlavaProcessor(images, tokenizer, 4, "default", num_additional_image_tokens=1)
    vision = _TILES | dict(image_size=20, model_type="clip_vision_model")
    token = tokenizer.convert_tokens_to_ids("<image>")
    return hf.LlavaConfig(
        text_config=_text("llama"), vision_config=vision, image_token_index=token
    ), processor


def _gemma3(tokenizer):
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    images = hf.Gemma3ImageProcessor(size=dict(height=32, width=32))
    ids = {f"{n}_token_index": getattr(tokenizer, f"{n}_token_id") for n in ("boi", "eoi", "image")}
    vision = _TILES | dict(vision_use_head=False)
    config = hf.Gemma3Config(
        text_config=_text("gemma3"), vision_config=vision, mm_tokens_per_image=16, **ids
    )
    return config, hf.Gemma3Processor(images, tokenizer, image_seq_length=16)


def _qwen(name, family, videos, **vision):
    def make(tokenizer):
        text = _text(family, head_dim=16, use_sliding_window=False, layer_types=None)
        text["rope_parameters"] = dict(
            rope_type="default", rope_theta=100.0, mrope_section=[4, 2, 2]
        )
        del text["model_type"]
        ids = {f"{key}_id": getattr(tokenizer, f"{key}_id") for key in _QWEN_TOKENS}
        config = getattr(hf, f"{name}Config")(text_config=text, vision_config=_QWEN | vision, **ids)
        sizes = dict(patch_size=4, size=dict(shortest_edge=8 * 64, longest_edge=64 * 64))
        parts = hf.Qwen2VLImageProcessor(**sizes), tokenizer, getattr(hf, videos)(**sizes)
        return config, getattr(hf, f"{name}Processor")(*parts)

    return make


class VisionFamily(NamedTuple):
    title: str
    covers: str
    make: Callable
    # What stands for an image in a prompt.
    image: str
    tokens: dict = {}  # noqa: RUF012
    real_weights: str = ""


_WIDTHS = dict(hidden_size=32, intermediate_size=48, out_hidden_size=64)
VISION_FAMILIES = {
    "idefics3": VisionFamily(
        "Idefics3, SmolVLM", "tiles", _idefics3, "<image>", {}, "SmolVLM-256M-Instruct"
    ),
    "llava": VisionFamily("LLaVA-1.5", "", _llava, "<image>"),
    "gemma3": VisionFamily(
        "Gemma 3",
        "attention both ways within an image",
        _gemma3,
        "<boi>",
        dict(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>"),
    ),
    "qwen2_vl": VisionFamily(
        "Qwen2-VL",
        "M-RoPE, padded images",
        _qwen("Qwen2VL", "qwen2", "Qwen2VLVideoProcessor", embed_dim=32, hidden_size=64),
        _QWEN_PROMPT,
        _QWEN_TOKENS,
    ),
    "qwen2_5_vl": VisionFamily(
        "Qwen2.5-VL",
        "windows in the encoder",
        _qwen(
            "Qwen2_5_VL",
            "qwen2",
            "Qwen2VLVideoProcessor",
            window_size=16,
            fullatt_block_indexes=[1],
            **_WIDTHS,
        ),
        _QWEN_PROMPT,
        _QWEN_TOKENS,
    ),
    "qwen3_vl": VisionFamily(
        "Qwen3-VL",
        "deepstack features",
        _qwen(
            "Qwen3VL",
            "qwen3",
            "Qwen3VLVideoProcessor",
            num_position_embeddings=16,
            deepstack_visual_indexes=[0, 1],
            **_WIDTHS,
        ),
        _QWEN_PROMPT,
        _QWEN_TOKENS,
    ),
}


def make_vision_model(folder, kind, byte_tokenizer):
    tokenizer = hf.AutoTokenizer.from_pretrained(
        byte_tokenizer, extra_special_tokens=VISION_FAMILIES[kind].tokens
    )
    config, processor = VISION_FAMILIES[kind].make(tokenizer)
    randomise(hf.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def picture(height, width, seed=0):
    pixels = np.random.default_rng([seed, height, width]).integers(256, size=(height, width, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def prompt(kind, *parts):
    images = [part for part in parts if not isinstance(part, str)]
    text = "".join(part if isinstance(part, str) else VISION_FAMILIES[kind].image for part in parts)
    return {"prompt": text} | ({"multi_modal_data": {"image": images}} if images else {})


class Oracle:
    def __init__(self, model, **options):
        settings = dict(dtype=torch.float32, attn_implementation="eager")
        self.lm = hf.AutoModelForImageTextToText.from_pretrained(model, **settings).eval()
        self.processor, self._options = hf.AutoProcessor.from_pretrained(model), options

    @torch.no_grad()
    def check(self, given, result, tolerance=TOLERANCE):
        """transformers' processor must make the same prompt, and its model the same logprobs."""
        images = given.get("multi_modal_data", {}).get("image")
        inputs = self.processor(
            text=given["prompt"], images=images, return_tensors="pt", **self._options
        )
        assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
        output, start = result.outputs[0], len(result.prompt_token_ids) - 1
        drawn = torch.tensor([list(output.token_ids)])
        for name, more in dict(
            input_ids=drawn, attention_mask=1, token_type_ids=0, mm_token_type_ids=0
        ).items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], 0 * drawn + more], 1)
        expected = self.lm(**inputs).logits[0, start:-1].log_softmax(-1).numpy()
        for row, entries in zip(expected, output.logprobs, strict=True):
            actual = [entry.logprob for entry in entries.values()]
            np.testing.assert_allclose(actual, row[list(entries)], atol=tolerance, rtol=0)
