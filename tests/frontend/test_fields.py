"""Every field of the installed vLLM's settings is honoured or refused. No engine starts."""

import dataclasses
from collections import Counter
from unittest import mock

import pytest
from vllm import LLM, AsyncEngineArgs, EngineArgs, SamplingParams
from vllm.config import ProfilerConfig, StructuredOutputsConfig
from vllm.exceptions import VLLMValidationError
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreRequest

from vllm_qaic.compat import decodable_request
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.frontend import refusals, requests
from vllm_qaic.frontend.argument_tables import CHOICES, HONOURED, NO_EFFECT, REFUSED
from vllm_qaic.frontend.prompt_logprobs import MAX_PROMPT_LOGPROBS, LogprobBudget
from vllm_qaic.patch.request_scope import current_budget, sharing

PARAMS = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
ARGUMENTS = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
PROFILER = dict(profiler="torch", torch_profiler_dir="/traces")


def check(params, tokens=3, vocab_size=50_000):
    fields = EngineCoreRequest.__struct_fields__
    required = dict.fromkeys(fields[: -len(EngineCoreRequest.__struct_defaults__)])
    given = dict(request_id="0", prompt_token_ids=[5] * tokens, arrival_time=0.0)
    request = EngineCoreRequest(**required | given | dict(sampling_params=params))
    requests.check_params(params)
    requests.check_request(decodable_request(request), vocab_size, current_budget())


def refused_field(params, **sizes):
    with pytest.raises(VLLMValidationError) as refusal:
        check(params, **sizes)
    assert refusal.value.parameter in refusal.value.args[0]
    return refusal.value.parameter


def from_command_line(*flags):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    return AsyncEngineArgs.from_cli_args(parser.parse_args(flags))


def from_llm(model="a/model", **given):
    with mock.patch("vllm.LLMEngine.from_engine_args", side_effect=InterruptedError) as start:
        with pytest.raises(InterruptedError):
            LLM(model, **given)
        return start.call_args.kwargs["engine_args"]


def from_a_round_trip(**given):
    return from_llm(**dataclasses.asdict(EngineArgs("a/model", **given)))


def test_every_sampling_field_is_in_one_table():
    listed = Counter([*requests.HONOURED_PARAMS, *requests.REFUSED_PARAMS])
    assert sorted(name for name in PARAMS if listed[name] != 1) == []


def test_every_engine_argument_is_in_one_table():
    listed = Counter([*HONOURED, *CHOICES, *REFUSED, *NO_EFFECT])
    assert sorted(name for name in ARGUMENTS if listed[name] != 1) == []


@pytest.mark.parametrize("name", sorted(PARAMS & set(requests.REFUSED_PARAMS)))
def test_a_refused_field_is_named(name):
    params = SamplingParams()
    setattr(params, name, 1)
    assert refused_field(params) == name


def test_a_field_from_a_later_release_must_keep_its_default():
    class Later(SamplingParams):
        top_a: float = 0.5

    requests.check_params(Later(top_a=0.5))
    assert refused_field(Later(top_a=0.0)) == "top_a"


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (dict(extra_args={"kv_transfer_params": {"do_remote_decode": True}}), "kv_transfer_params"),
        (dict(extra_args={"ngram_size": 3}), "extra_args"),
        (dict(bad_words=["a", " \n"]), "bad_words"),
    ],
)
def test_a_value_that_nothing_would_honour_is_named(settings, name):
    assert refused_field(SamplingParams(**settings)) == name


def test_prompt_logprobs_are_bounded_in_all():
    fitting = MAX_PROMPT_LOGPROBS // 50_000
    check(SamplingParams(prompt_logprobs=-1), tokens=fitting)
    check(SamplingParams(prompt_logprobs=20), tokens=2**17)
    for count in (-1, 50_000):
        params = SamplingParams(prompt_logprobs=count)
        assert refused_field(params, tokens=fitting + 1) == "prompt_logprobs"


def test_sequences_and_prompts_share_the_bound_on_prompt_logprobs():
    # 2**3 sequences of 2**16 tokens with 2**4 logprobs each are exactly the limit.
    check(SamplingParams(prompt_logprobs=16, n=8), tokens=2**16)
    assert refused_field(SamplingParams(prompt_logprobs=16, n=9), tokens=2**16) == "prompt_logprobs"
    assert (
        refused_field(SamplingParams(prompt_logprobs=0, n=129), tokens=2**16) == "prompt_logprobs"
    )
    with sharing(LogprobBudget()):
        for _ in range(2):
            check(SamplingParams(prompt_logprobs=16, n=4), tokens=2**16)
        assert refused_field(SamplingParams(prompt_logprobs=0), tokens=1) == "prompt_logprobs"


@pytest.mark.parametrize("field", ["bad_words", "stop"])
def test_a_lone_surrogate_is_refused_offline_too(field):
    assert refused_field(SamplingParams(**{field: ["a\ud800"]})) == field


@pytest.mark.parametrize("make", [EngineArgs, from_command_line, from_llm, from_a_round_trip])
def test_defaults_pass_with_no_remark(make, logged):
    refusals.refuse_unsupported(make())
    assert logged() == []


def test_a_round_trip_changes_no_argument():
    given = dict(
        compilation_config=dict(mode=0, pass_config=dict(eliminate_noops=False)),
        structured_outputs_config=StructuredOutputsConfig(backend="xgrammar"),
        profiler_config=ProfilerConfig(**PROFILER),
        additional_config={"device_group": [1]},
        disable_log_stats=True,
    )
    assert vars(from_a_round_trip(**given)) == vars(from_llm(**given))


def test_what_was_set_is_still_refused_after_a_round_trip():
    with pytest.raises(UnsupportedError, match="enable_fault_tolerance"):
        refusals.refuse_unsupported(from_a_round_trip(enable_fault_tolerance=True))


@pytest.mark.parametrize("name", sorted(ARGUMENTS & {*REFUSED, *CHOICES}))
def test_a_refused_argument_is_named(name):
    args = EngineArgs()
    setattr(args, name, 7)
    with pytest.raises(UnsupportedError, match=name):
        refusals.refuse_unsupported(args)


def test_flags_for_a_gpu_are_accepted_and_logged(logged):
    flags = ["--enforce-eager", "--gpu-memory-utilization=0.5", "--no-async-scheduling"]
    flags += ["--attention-backend=FLASHINFER", "--load-format=fastsafetensors"]
    flags += ["--quantization=awq_marlin", "--kv-cache-dtype=fp8_e5m2"]
    args = from_command_line(*flags)
    refusals.refuse_unsupported(args)
    (line,) = set(logged())
    named = "enforce_eager gpu_memory_utilization attention_backend fastsafetensors marlin e5m2"
    assert all(name in line for name in named.split())
    assert (args.quantization, args.load_format, args.kv_cache_dtype) == ("awq", "auto", "fp8")


def test_arguments_from_a_later_release_must_keep_their_defaults(monkeypatch):
    # With empty tables, every argument is as new to the plugin as a later release's would be.
    for table in ("HONOURED", "REFUSED", "NO_EFFECT"):
        monkeypatch.setattr(refusals, table, {})
    refusals.refuse_unsupported(EngineArgs())
    refusals.refuse_unsupported(from_command_line())
    for name, value in (("max_logprobs", 0), ("enforce_eager", True)):
        with pytest.raises(UnsupportedError, match=f"{name} is newer"):
            refusals.refuse_unsupported(EngineArgs(**{name: value}))


@pytest.mark.parametrize("form", [dict, ProfilerConfig])
@pytest.mark.parametrize(
    "options",
    [
        dict(max_iterations=3),
        dict(delay_iterations=1),
        dict(torch_profiler_record_shapes=True),
        dict(torch_profiler_dir="gs://bucket/traces"),
        dict(profiler="cuda", torch_profiler_dir=""),
    ],
)
def test_a_profiler_option_that_the_trace_lacks_is_named(form, options):
    refusals.refuse_unsupported(EngineArgs(profiler_config=form(**PROFILER, ignore_frontend=True)))
    with pytest.raises(UnsupportedError, match=f"profiler_config.{next(iter(options))}"):
        refusals.refuse_unsupported(EngineArgs(profiler_config=form(**PROFILER | options)))
