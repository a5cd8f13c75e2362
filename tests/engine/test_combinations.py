"""Every pair of features, in as few engines as cover them.

`table` makes the table of docs/combinations.md from the cases below. It writes "yes" only for a
pair that one of them runs together, and it fails for a pair that has no case.
"""

import functools
import itertools
import re
from typing import NamedTuple

import pytest
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.adapters import make_adapter
from tests.engines import TINY_ENGINE, counter, engine
from tests.families import make_checkpoint, random_tokens
from tests.models.vision import CONTEXT, Oracle, make_vision_model, picture, prompt
from tests.speech import WHISPER, audio_prompt, speak
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.sampler import DeviceSampler

METHODS = {"n-gram": "ngram", "suffix": "suffix", "draft model": "draft_model"}
OTHERS = (
    "LoRA",
    "prefix caching",
    "structured output",
    "async scheduling",
    "buckets",
    "device sampling",
    "MXFP6 + MXINT8",
)
MULTIMODAL = ("images", "Whisper")
# Pairs that start-up refuses, with a word of the error.
REFUSED = {
    ("images", "draft model"): "draft model",
    ("Whisper", "draft model"): "draft model",
    ("Whisper", "LoRA"): "enable_lora",
}
# With any speculation, these give way: the table's word, and what start-up logs.
BESIDE_SPECULATION = {
    "async scheduling": ("sync", "async_scheduling is off"),
    "buckets": ("batch only", "(ccl_enabled) is off"),
    "device sampling": ("on host", "aic_include_sampler is off"),
}
# Pairs of which the second gives way, with the table's word.
GIVES_WAY = {
    **{(m, name): word for m in METHODS for name, (word, _) in BESIDE_SPECULATION.items()},
    ("Whisper", "prefix caching"): "off",
}


class Case(NamedTuple):
    """One engine: a kind of model with every feature that it takes, and perhaps speculation."""

    model: str
    method: str | None

    @property
    def asked(self):
        others = (name for name in OTHERS if (self.model, name) not in REFUSED)
        return {self.model, self.method, *others} - {None}

    @property
    def in_force(self):
        return self.asked - {second for first, second in GIVES_WAY if first in self.asked}


CASES = [
    Case(*pair)
    for pair in itertools.product(("text", *MULTIMODAL), (None, *METHODS))
    if pair not in REFUSED
]


def outcome(first, second):
    if first == second:
        return "-"
    for pair in ((first, second), (second, first)):
        if pair in REFUSED:
            return "refused"
        if pair in GIVES_WAY and any({*pair} <= case.asked for case in CASES):
            return GIVES_WAY[pair]
    assert any({first, second} <= case.in_force for case in CASES), f"No case: {first}, {second}"
    return "yes"


def table():
    """The heading, and then the rows."""
    columns = (*OTHERS, *MULTIMODAL)
    rows = [[name, *(outcome(name, other) for other in columns)] for name in (*METHODS, *OTHERS)]
    return [["", *columns], *rows]


class Traffic(NamedTuple):
    """A model, and the parts from which its requests are made."""

    model: str
    prompts: list
    adapters: list
    # A grammar whose text repeats itself, so that drafts are accepted.
    regex: str = "(ab){3}[0-9]{3}(ab){3}"
    # Compute context lengths that the requests grow past.
    contexts: tuple = (24, 48)
    settings: dict = {}  # noqa: RUF012


@pytest.fixture(scope="module")
def traffic(tiny, byte_tokenizer, tmp_path_factory):
    """traffic(kind) is the Traffic for a kind of model."""
    folder = tmp_path_factory.mktemp

    def text():
        model = tiny("llama")
        prompts = [{"prompt_token_ids": random_tokens(18) + random_tokens(n)} for n in (1, 2)]
        adapters = [make_adapter(folder("lora"), model, number) for number in (1, 2, 3)]
        return Traffic(model, prompts, adapters, settings=dict(tokenizer=byte_tokenizer))

    def images():
        model = make_vision_model(folder("qwen"), "qwen2_vl", byte_tokenizer)
        prompts = [prompt("qwen2_vl", "abab", picture(24, 48), end) for end in ("ab", "ababab")]
        style = dict(r=4, target_modules=["q_proj", "down_proj"])
        adapter = make_adapter(folder("lora"), Oracle(model).lm, **style)
        sizes = dict(max_model_len=CONTEXT, mm_processor_kwargs=dict(max_pixels=64 * 64))
        return Traffic(model, prompts, [adapter], contexts=(32, 40), settings=sizes)

    def speech():
        prompts = [audio_prompt(speak("Good morning."))]
        return Traffic(WHISPER, prompts, [], r"( Good morning\.){4}", contexts=(8,))

    makers = {"text": text, "images": images, "Whisper": speech}
    return functools.cache(lambda kind: makers[kind]())


def speculation(method, draft):
    if method is None:
        return {}
    keys = {"n-gram": dict(prompt_lookup_max=2), "draft model": dict(model=draft)}.get(method, {})
    return dict(speculative_config=dict(method=METHODS[method], num_speculative_tokens=3, **keys))


def run(traffic, **settings):
    """Start an engine. Gives its tokens, the features seen to be in force, and its ProgramSpec."""
    grammar = StructuredOutputsParams(regex=traffic.regex)
    requests = itertools.product(traffic.prompts, [None, *traffic.adapters], (None, grammar))
    prompts, loras, grammars = map(list, zip(*requests, strict=True))
    params = [SamplingParams(temperature=0, max_tokens=20, structured_outputs=g) for g in grammars]
    settings |= dict(quantization="mxfp6", kv_cache_dtype="mxint8")
    settings |= dict(skip_tokenizer_init=False, disable_log_stats=False)
    if traffic.adapters:
        settings |= dict(enable_lora=True, max_loras=2)
    with engine(traffic.model, **traffic.settings, **settings) as llm:
        results = llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
        config = llm.llm_engine.vllm_config
        accepted = config.speculative_config and counter(llm, "spec_decode_num_accepted_tokens")

    spec = config.qaic_plan.spec
    seen = {
        "LoRA": spec.find(Adapters),
        "prefix caching": any(result.num_cached_tokens for result in results),
        # vLLM puts the bytes of a random prompt that are no whole characters before the text.
        "structured output": re.search(f"{traffic.regex}$", results[1].outputs[0].text),
        "async scheduling": config.scheduler_config.async_scheduling,
        "buckets": spec.shapes[0].context,
        "device sampling": spec.find(DeviceSampler),
        "MXFP6 + MXINT8": spec.formats.mxfp6 and spec.formats.mxint8_kv,
    }
    if config.speculative_config:
        titles = {method: title for title, method in METHODS.items()}
        seen[titles[config.speculative_config.method]] = accepted
    tokens = [result.outputs[0].token_ids for result in results]
    return tokens, {name for name in seen if seen[name]}, spec


@pytest.fixture(scope="module")
def plain(traffic):
    """plain(kind) is the tokens with no feature but those that change them.

    Those are adapters, grammars and number formats. Other tests hold each to an oracle.
    """
    off = dict(async_scheduling=False, enable_prefix_caching=False, performance_mode="throughput")
    return functools.cache(lambda kind: run(traffic(kind), **off)[0])


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.model}-{case.method}")
def test_everything_at_once_gives_the_plain_tokens(case, traffic, plain, tiny, logged):
    keys = dict(
        comp_ctx_lengths_decode=traffic(case.model).contexts,
        aic_include_sampler=True,
        aic_include_guided_decoding=True,
        # So that some drafts are accepted on any machine.
        **({"adaptive_speculation": False} if case.method else {}),
    )
    tokens, in_force, spec = run(
        traffic(case.model),
        async_scheduling=True,
        enable_prefix_caching=True,
        additional_config={"override_qaic_config": keys},
        **speculation(case.method, tiny("llama")),
    )
    assert in_force == case.in_force - {case.model}
    assert {shape.batch_size for shape in spec.shapes} >= {1, 2, 4}
    for _, words in BESIDE_SPECULATION.values():
        assert any(words in line for line in logged()) == bool(case.method)
    assert tokens == plain(case.model)


@pytest.mark.parametrize(("kind", "feature"), REFUSED)
def test_a_refused_pair_is_named(kind, feature, traffic, tiny, tmp_path):
    # vLLM itself would refuse a draft with another vocabulary.
    draft = make_checkpoint(tmp_path, vocab_size=51865) if kind == "Whisper" else tiny("llama")
    asked = dict(enable_lora=True) if feature == "LoRA" else speculation(feature, draft)
    settings = TINY_ENGINE | traffic(kind).settings | dict(skip_tokenizer_init=False) | asked
    with pytest.raises(UnsupportedError, match=REFUSED[kind, feature]):
        EngineArgs(traffic(kind).model, **settings).create_engine_config()
