"""Tiny random vision-language checkpoints with their processors, and transformers as the oracle."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tests.families import FAMILIES, TOLERANCE, Family, decoder_families, randomise, tiny_config

CONTEXT = 128
# For the families whose images, or whose words around a video, cannot be made short.
LONG_CONTEXT = 640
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
_QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
_WIDTHS = dict(hidden_size=32, intermediate_size=48, out_hidden_size=64)
_QWEN_WINDOWS = _WIDTHS | dict(window_size=16, fullatt_block_indexes=[1])
_QWEN3 = _WIDTHS | dict(num_position_embeddings=16)
_PIXELS = dict(patch_size=4, size=dict(shortest_edge=8 * 64, longest_edge=64 * 64))
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)
_SHARED_EXPERT = _EXPERTS | dict(num_experts=4, shared_expert_intermediate_size=32)
_WINDOWS = dict(
    sliding_window=20, layer_types=["sliding_attention", "full_attention", "sliding_attention"]
)
_SIGLIP = dict(model_type="siglip_vision_model", vision_use_head=False)
_LAYOUTS = dict(image_grid_pinpoints=[[12, 24], [24, 12], [24, 24], [36, 12]])
_GEMMA_TOKENS = dict(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
_GEMMA_TOKENS |= dict(boa_token="<boa>", eoa_token="<eoa>", audio_token="<audio>")
_GLM_PROMPT = "<|begin_of_image|><|image|><|end_of_image|>"
_GLM_TOKENS = {
    "image_token": "<|image|>",
    "video_token": "<|video|>",
    "image_start_token": "<|begin_of_image|>",
    "image_end_token": "<|end_of_image|>",
    "video_start_token": "<|begin_of_video|>",
    "video_end_token": "<|end_of_video|>",
}
_IDEFICS_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
_IDEFICS_TOKENS += [f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)]


def _text(family, **changes):
    return tiny_config(family, max_position_embeddings=CONTEXT, **changes).to_dict()


def _idefics(name, **parts):
    def make(tokenizer):
        tokenizer.add_special_tokens({"additional_special_tokens": _IDEFICS_TOKENS})
        sizes = dict(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        images = getattr(hf, f"{name}ImageProcessor")(**sizes)
        more = {key: getattr(hf, part)(**sizes) for key, part in parts.items()}
        processor = getattr(hf, f"{name}Processor")(images, tokenizer, image_seq_len=4, **more)
        ids = dict(image_token_id=tokenizer.convert_tokens_to_ids("<image>"), pad_token_id=0)
        parts_of_model = dict(text_config=_text("llama"), vision_config=_TILES)
        parts_of_model["text_config"]["max_position_embeddings"] = LONG_CONTEXT
        return getattr(hf, f"{name}Config")(scale_factor=4, **parts_of_model, **ids), processor

    return make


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


def _gemma4(family, **vision):
    def make(tokenizer):
        images = hf.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
        parts = hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor()
        processor = hf.Gemma4Processor(*parts, image_seq_length=70)
        ids = {
            f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("boi", "eoi", "image")
        }
        tower = _TOWER | dict(num_key_value_heads=2, head_dim=16, position_embedding_size=64)
        tower |= dict(patch_size=4, pooling_kernel_size=2, default_output_length=70)
        text = _text(decoder_families()[family]._replace(wrapper=""))
        text["max_position_embeddings"] = LONG_CONTEXT
        return hf.Gemma4Config(text_config=text, vision_config=tower | vision, **ids), processor

    return make


def _llava_next(tokenizer):
    images = hf.LlavaNextImageProcessor(
        size={"shortest_edge": 12}, crop_size=dict(height=12, width=12), **_LAYOUTS
    )
    processor = hf.LlavaNextProcessor(
        images, tokenizer, 4, "default", num_additional_image_tokens=1
    )
    config = hf.LlavaNextConfig(
        text_config=_text("llama"),
        vision_config=_TILES | dict(image_size=12, model_type="clip_vision_model"),
        image_token_index=tokenizer.image_token_id,
        **_LAYOUTS,
    )
    return config, processor


def _llava_onevision(tokenizer):
    images = hf.LlavaOnevisionImageProcessor(size=dict(height=12, width=12), **_LAYOUTS)
    videos = hf.LlavaOnevisionVideoProcessor()
    config = hf.LlavaOnevisionConfig(
        text_config=_text("qwen2"),
        vision_config=_TILES | _SIGLIP | dict(image_size=12),
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        **_LAYOUTS,
    )
    return config, hf.LlavaOnevisionProcessor(images, tokenizer, videos, 9, "full")


def _internvl(tokenizer):
    size = dict(size=dict(height=16, width=16))
    images = hf.GotOcr2ImageProcessor(max_patches=3, **size)
    config = hf.InternVLConfig(
        text_config=_text("qwen2"),
        vision_config=_TILES | dict(image_size=16, use_qk_norm=True),
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    return config, hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(**size), 4)


def _cohere2(tokenizer):
    images = hf.Cohere2VisionImageProcessor(size=dict(height=16, width=16), max_patches=3)
    images.patch_size = 2
    config = hf.Cohere2VisionConfig(
        text_config=_text(Family("", "cohere2", config=_WINDOWS)),
        vision_config=_TILES | _SIGLIP | dict(image_size=16),
        image_token_id=tokenizer.image_token_id,
        alignment_intermediate_size=48,
    )
    return config, hf.Cohere2VisionProcessor(images, tokenizer)


def _llama4(tokenizer):
    words = ["image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator"]
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{word}|>" for word in words]})
    images = hf.Llama4ImageProcessor(size=dict(height=16, width=16), max_patches=3)
    text = dict(head_dim=16, intermediate_size_mlp=48, num_local_experts=4, attention_chunk_size=24)
    widths = dict(projector_input_dim=40, projector_output_dim=40, vision_output_dim=40)
    config = hf.Llama4Config(
        text_config=_text(Family("", "llama4_text", config=text), no_rope_layer_interval=2),
        vision_config=_TILES | widths | dict(image_size=16, intermediate_size=128),
        image_token_index=tokenizer.convert_tokens_to_ids("<|patch|>"),
    )
    return config, hf.Llama4Processor(images, tokenizer, patch_size=4)


def _mistral3(tokenizer):
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]}
    )
    images = hf.PixtralImageProcessor(size={"longest_edge": 48}, patch_size=4)
    config = hf.Mistral3Config(
        text_config=_text("mistral"),
        vision_config=_TILES | dict(model_type="pixtral", image_size=48, head_dim=16),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    return config, hf.PixtralProcessor(images, tokenizer, 4, spatial_merge_size=2)


def _qwen(name, family, processor="Qwen3VL", **vision):
    def make(tokenizer):
        if name.startswith("Qwen3_5"):
            text = _text(family, head_dim=64)
        else:
            text = _text(family, head_dim=16, use_sliding_window=False, layer_types=None)
        text["rope_parameters"] = dict(
            rope_type="default", rope_theta=100.0, mrope_section=[4, 2, 2]
        )
        del text["model_type"]
        if not text.get("layer_types"):
            text.pop("layer_types", None)
        ids = {f"{key}_id": getattr(tokenizer, f"{key}_id") for key in _QWEN_TOKENS}
        config = getattr(hf, f"{name}Config")(text_config=text, vision_config=_QWEN | vision, **ids)
        videos = hf.Qwen3VLVideoProcessor if processor == "Qwen3VL" else hf.Qwen2VLVideoProcessor
        parts = hf.Qwen2VLImageProcessor(**_PIXELS), tokenizer, videos(**_PIXELS)
        return config, getattr(hf, f"{processor}Processor")(*parts)

    return make


def _exaone(tokenizer):
    config = hf.Exaone4_5_Config(
        text_config=_text(Family("", "exaone4", config=_WINDOWS)),
        vision_config=_QWEN | _QWEN_WINDOWS | dict(num_heads=4, num_key_value_heads=2),
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
    )
    parts = hf.Qwen2VLImageProcessor(**_PIXELS), tokenizer, hf.Qwen2VLVideoProcessor(**_PIXELS)
    return config, hf.Exaone4_5_Processor(*parts)


def _glm(name, text_type, rotated, **text):
    def make(tokenizer):
        rope = dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=rotated)
        rope["mrope_section"] = [int(count * rotated) for count in (4, 2, 2)]
        config = getattr(hf, f"{name}Config")(
            text_config=_text(Family("", text_type, config=text), rope_parameters=rope),
            vision_config=_QWEN | _WIDTHS | dict(image_size=20),
            **{f"{key}_id": getattr(tokenizer, f"{key}_id") for key in _GLM_TOKENS},
        )
        sizes = dict(patch_size=4, size=dict(shortest_edge=8 * 64, longest_edge=2 * 64 * 64))
        parts = hf.Glm4vImageProcessor(**sizes), tokenizer, hf.Glm4vVideoProcessor(**sizes)
        return config, hf.Glm4vProcessor(*parts)

    return make


class VisionFamily(NamedTuple):
    title: str
    covers: str
    make: Callable
    # What stands for an image in a prompt.
    image: str
    tokens: dict = {}  # noqa: RUF012
    real_weights: str = ""


def _qwen_family(title, covers, *arguments, **vision):
    return VisionFamily(title, covers, _qwen(*arguments, **vision), _QWEN_PROMPT, _QWEN_TOKENS)


ALL_VISION_FAMILIES = {
    "idefics3": VisionFamily(
        "Idefics3, SmolVLM", "tiles", _idefics("Idefics3"), "<image>", {}, "SmolVLM-256M-Instruct"
    ),
    "smolvlm": VisionFamily(
        "SmolVLM2",
        "video",
        _idefics("SmolVLM", video_processor="SmolVLMVideoProcessor"),
        "<image>",
        {},
        "SmolVLM2-256M-Video-Instruct",
    ),
    "llava": VisionFamily("LLaVA-1.5", "", _llava, "<image>"),
    "gemma3": VisionFamily(
        "Gemma 3",
        "attention both ways within an image",
        _gemma3,
        "<boi>",
        _GEMMA_TOKENS,
    ),
    "gemma4": VisionFamily(
        "Gemma 4 26B, 31B",
        "attention both ways within an image, in sliding layers only",
        _gemma4("gemma4-moe", standardize=True),
        "<soft>",
        _GEMMA_TOKENS,
    ),
    "gemma4-e": VisionFamily(
        "Gemma 4 E2B, E4B",
        "per-layer inputs, clipped projections",
        _gemma4("gemma4", use_clipped_linears=True),
        "<soft>",
        _GEMMA_TOKENS,
    ),
    "internvl": VisionFamily(
        "InternVL3 and 3.5 (the `-hf` checkpoints)",
        "",
        _internvl,
        "<IMG_CONTEXT>",
        dict(start_image_token="<img>", end_image_token="</img>", video_token="<video>")
        | dict(context_image_token="<IMG_CONTEXT>"),
    ),
    "cohere2_vision": VisionFamily(
        "Command A Vision",
        "",
        _cohere2,
        "<image>",
        dict(boi_token="<boi>", eoi_token="<eoi>", image_token="<image>")
        | dict(img_line_break_token="<break>"),
    ),
    "llama4": VisionFamily("Llama 4", "complex RoPE in the encoder", _llama4, "<|image|>"),
    "llava_next": VisionFamily(
        "LLaVA-NeXT", "tiles joined into rows", _llava_next, "<image>", dict(image_token="<image>")
    ),
    "llava_onevision": VisionFamily(
        "LLaVA-OneVision",
        "",
        _llava_onevision,
        "<image>",
        dict(image_token="<image>", video_token="<video>"),
    ),
    "mistral3": VisionFamily("Mistral Small 3.1", "Pixtral's encoder", _mistral3, "[IMG]"),
    "qwen2_vl": _qwen_family(
        "Qwen2-VL",
        "M-RoPE, padded images, video",
        "Qwen2VL",
        "qwen2",
        "Qwen2VL",
        embed_dim=32,
        hidden_size=64,
    ),
    "qwen2_5_vl": _qwen_family(
        "Qwen2.5-VL",
        "windows in the encoder, video with positions by time",
        "Qwen2_5_VL",
        "qwen2",
        "Qwen2_5_VL",
        **_QWEN_WINDOWS,
    ),
    "qwen3_vl": _qwen_family(
        "Qwen3-VL",
        "deepstack features, video with timestamps",
        "Qwen3VL",
        "qwen3",
        deepstack_visual_indexes=[0, 1],
        **_QWEN3,
    ),
    "qwen3_vl_moe": _qwen_family(
        "Qwen3-VL MoE",
        "video",
        "Qwen3VLMoe",
        "qwen3-moe",
        deepstack_visual_indexes=[0, 1],
        **_QWEN3,
    ),
    "qwen3_5": _qwen_family("Qwen3.5", "recurrent state, video", "Qwen3_5", "qwen3.5", **_QWEN3),
    "qwen3_5_moe": _qwen_family(
        "Qwen3.5 MoE",
        "video",
        "Qwen3_5Moe",
        Family("", "qwen3_5_moe_text", config=FAMILIES["qwen3.5"].config | _SHARED_EXPERT),
        **_QWEN3,
    ),
    "exaone4_5": VisionFamily(
        "EXAONE 4.5", "grouped heads in the encoder", _exaone, _QWEN_PROMPT, _QWEN_TOKENS
    ),
    "glm4v": VisionFamily(
        "GLM-4.1V", "bicubic positions", _glm("Glm4v", "glm4v_text", 0.5), _GLM_PROMPT, _GLM_TOKENS
    ),
    "glm4v_moe": VisionFamily(
        "GLM-4.5V",
        "",
        _glm("Glm4vMoe", "glm4v_moe_text", 0.5, n_routed_experts=4, head_dim=16, **_EXPERTS),
        _GLM_PROMPT,
        _GLM_TOKENS,
    ),
    "glm_ocr": VisionFamily(
        "GLM-OCR", "", _glm("GlmOcr", "glm_ocr_text", 1.0), _GLM_PROMPT, _GLM_TOKENS
    ),
}
# CI runs one family for each kind of encoder. VISION_FAMILIES=all, or a list of keys, runs others.
_CHOSEN = os.environ.get(
    "VISION_FAMILIES", "smolvlm,gemma4,llava_next,mistral3,qwen2_5_vl,qwen3_vl"
)
VISION_FAMILIES = {
    kind: ALL_VISION_FAMILIES[kind]
    for kind in (ALL_VISION_FAMILIES if _CHOSEN == "all" else _CHOSEN.split(","))
}


def make_vision_model(folder, kind, byte_tokenizer):
    tokenizer = hf.AutoTokenizer.from_pretrained(
        byte_tokenizer, extra_special_tokens=ALL_VISION_FAMILIES[kind].tokens
    )
    config, processor = ALL_VISION_FAMILIES[kind].make(tokenizer)
    model = randomise(hf.AutoModelForImageTextToText.from_config(config))
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.fill_(-2 if name.endswith("min") else 2.5)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.normal_()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def picture(height, width, seed=0):
    pixels = np.random.default_rng([seed, height, width]).integers(256, size=(height, width, 3))
    return Image.fromarray(pixels.astype(np.uint8))


class Video(NamedTuple):
    frames: np.ndarray
    metadata: dict


def video(count, height, width, fps=2.0):
    frames = np.stack([np.asarray(picture(height, width, seed)) for seed in range(count)])
    metadata = dict(fps=fps, duration=count / fps, total_num_frames=count)
    return Video(frames, metadata | dict(frames_indices=[*range(count)], do_sample_frames=False))


def prompt(kind, *parts):
    text = ""
    data = {}
    for part in parts:
        if isinstance(part, str):
            text += part
        elif isinstance(part, Video):
            text += "<video>" if kind == "smolvlm" else _QWEN_VIDEO
            data.setdefault("video", []).append(tuple(part))
        else:
            text += ALL_VISION_FAMILIES[kind].image
            data.setdefault("image", []).append(part)
    return {"prompt": text} | ({"multi_modal_data": data} if data else {})


class Oracle:
    def __init__(self, model, **options):
        # An engine puts some classes of vLLM's own into AutoConfig.
        kind = hf.PreTrainedConfig.get_config_dict(model)[0]["model_type"]
        config = getattr(hf, CONFIG_MAPPING_NAMES[kind]).from_pretrained(model)
        settings = dict(config=config, dtype=torch.float32, attn_implementation="eager")
        self.lm = hf.AutoModelForImageTextToText.from_pretrained(model, **settings).eval()
        self.processor, self._options = hf.AutoProcessor.from_pretrained(model), options

    def inputs(self, given):
        data = given.get("multi_modal_data", {})
        options = self._options | given.get("mm_processor_kwargs", {})
        if videos := data.get("video"):
            options["videos"] = [frames for frames, _ in videos]
            options["do_sample_frames"] = False
            options["video_metadata"] = [
                {key: value for key, value in metadata.items() if key != "do_sample_frames"}
                for _, metadata in videos
            ]
        images = data.get("image")
        return self.processor(text=given["prompt"], images=images, return_tensors="pt", **options)

    @torch.no_grad()
    def check(self, given, result, tolerance=TOLERANCE):
        """transformers' processor must make the same prompt, and its model the same logprobs."""
        inputs = self.inputs(given)
        both = (inputs["input_ids"][0].tolist(), result.prompt_token_ids)
        assert both[0] == both[1], "\n".join(map(self.processor.tokenizer.decode, both))
        output, start = result.outputs[0], len(result.prompt_token_ids) - 1
        drawn = torch.tensor([list(output.token_ids)])
        for name, more in dict(
            input_ids=drawn, attention_mask=1, token_type_ids=0, mm_token_type_ids=0
        ).items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], 0 * drawn + more], 1)
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"].float()
        expected = self.lm(**inputs).logits[0, start:-1].log_softmax(-1).numpy()
        for row, entries in zip(expected, output.logprobs, strict=True):
            actual = [entry.logprob for entry in entries.values()]
            np.testing.assert_allclose(actual, row[list(entries)], atol=tolerance, rtol=0)
