"""Whichever unshown pass a card rejects or miscomputes, a default engine starts and is right."""

import numpy as np
import pytest
import torch
from transformers import AutoModel
from vllm import EngineArgs
from vllm.config import KVTransferConfig

from tests.backends.test_compiler_process import wait_for
from tests.engines import TINY_ENGINE, assert_logprobs_match, engine, generate, keys
from tests.export.test_four_bit_experts import KINDS
from tests.families import FP16_TOLERANCE, TOLERANCE, load_oracle, make_checkpoint, random_tokens
from tests.services import free_port
from vllm_qaic.backends.card import compiler
from vllm_qaic.config.tables import SKIPPABLE
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.errors import CompileError, QaicCompilationComplete, UnsupportedError
from vllm_qaic.program.known_passes import PASSES

LONG = dict(max_model_len=4352, hf_overrides=dict(max_position_embeddings=4352))
# For what the log names: a family, the engine's arguments, and a value that only that pass makes.
FLAWS = {
    "Rings": ("gemma3", {}, "^ring_key"),
    "KVCopies": ("llama", dict(tensor_parallel_size=4), "^kv_heads/.* Gather"),
    "BlockedAttention": ("llama", LONG, " Exp$"),
    "the dense form of experts": ("mixtral", {}, " If$"),
    "ExpertLanes": ("mixtral", {}, "^lanes/.* MatMul"),
    "GroupedAttention": ("mixtral", keys(prefill_only=True, num_devices=2), "^groups/.* MatMul"),
    "experts": ("awq", {}, " DequantizeLinear$"),
}
WAYS = ["rejects", "miscomputes"]


@pytest.fixture(autouse=True)
def host(sdk, quick_compiler, monkeypatch):
    sdk.configure(exact_state=True)
    for name, value in (sdk.environ | {"VLLM_QAIC_CARD_TRIAL": ""}).items():
        monkeypatch.setenv(name, value)
    yield
    # An engine's process may outlast its shutdown by a moment.
    wait_for(lambda: not sdk.held())


def left_out(logged):
    return [line for line in logged() if "so it is left out" in line]


def configure(model, **arguments):
    return EngineArgs(model, **TINY_ENGINE | arguments).create_engine_config()


def test_every_unshown_pass_that_a_default_engine_may_have_is_tested():
    unshown = {kind.__name__ for kind in PASSES if not kind.shown} & {*SKIPPABLE}
    assert unshown <= {*FLAWS, "Pool"}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", FLAWS)
def test_a_default_engine_is_right(name, way, tiny, sdk, logged, monkeypatch, tmp_path):
    family, arguments, pattern = FLAWS[name]
    model, oracle = KINDS[family](tmp_path) if family in KINDS else (tiny(family), None)
    tolerance = FP16_TOLERANCE if family in KINDS else TOLERANCE
    # So little that a tiny model's attention needs blocks.
    monkeypatch.setitem(PRODUCTS, "pro", PRODUCTS["pro"]._replace(scratch=2**14))
    sdk.configure(flaws={pattern: way})
    with engine(model, **arguments) as llm:
        prompts = [random_tokens(50), random_tokens(7, seed=1)]
        for result in generate(llm, prompts, max_tokens=4, logprobs=-1):
            assert_logprobs_match(result, oracle or load_oracle(model), tolerance)
    (line,) = left_out(logged)
    assert name in line and (
        "differ from the reference" in line or way == "rejects" or "check" in line
    )


@pytest.mark.parametrize("way", WAYS)
def test_a_default_embedder_is_right(way, tiny, sdk, logged, byte_tokenizer):
    model, tokens = tiny("bert", "embed"), random_tokens(20)
    sdk.configure(flaws={"^pooling/": way})
    words = dict(tokenizer=byte_tokenizer, skip_tokenizer_init=False)
    with engine(model, runner="pooling", long_prefill_token_threshold=0, **words) as llm:
        (result,) = llm.embed([{"prompt_token_ids": tokens}], use_tqdm=False)
    first = (
        AutoModel.from_pretrained(model)(torch.tensor([tokens])).last_hidden_state[0, 0].detach()
    )
    np.testing.assert_allclose(result.outputs.embedding, first / first.norm(), atol=TOLERANCE)
    assert ["Pool" in line for line in left_out(logged)] == [True]


def test_the_verdict_is_remembered_and_a_key_skips_the_trial(tiny, sdk, logged, cache_root):
    sdk.configure(flaws={"^ring_key": "miscomputes"})
    with pytest.raises(QaicCompilationComplete):
        configure(tiny("gemma3"), **keys(card_trial=False, compile_only=True))
    untried = configure(tiny("gemma3"), **keys(card_trial=False)).qaic_plan
    assert len(sdk.compiles()) == 1
    # That program is in the cache now, and must not be trusted for that.
    first = configure(tiny("gemma3")).qaic_plan
    # The failure is tried twice.
    assert len(sdk.compiles()) == 4 and first.spec != untried.spec
    assert configure(tiny("gemma3")).qaic_plan.spec == first.spec
    assert (len(sdk.compiles()), len(left_out(logged))) == (4, 2)
    # Nothing is left of the copies.
    labels = (file.read_text() for file in cache_root.glob("qaic/[ep]*/*/manifest.json"))
    assert not any("small copy" in text for text in labels)


def test_a_pass_that_was_asked_for_is_refused(tiny, sdk):
    sdk.configure(flaws={"^block_table": "miscomputes"})
    with pytest.raises(UnsupportedError, match="with paged_kv, and passes it without"):
        configure(tiny("llama"), **keys(paged_kv=True))


@pytest.mark.parametrize(
    "arguments",
    [
        keys(aic_include_sampler=True, mxfp6=True, mxint8=True) | dict(enable_lora=True),
        keys(paged_kv=True, mixed_batches=True, stages=2, num_devices=2),
        dict(speculative_config=dict(method="ngram", num_speculative_tokens=3)),
    ],
    ids=["sampler", "pages", "drafts"],
)
def test_a_sound_card_loses_nothing_in_fp16(arguments, tiny, sdk, logged):
    sdk.configure(fp16=True, exact_state=False, mxfp6_rule="ocp")
    configure(tiny("llama"), **arguments)
    assert len(sdk.compiles()) == 1 and not left_out(logged)


def test_a_host_that_fails_everything_is_not_remembered(tiny, sdk):
    with sdk.fault("compile_fails"), pytest.raises(CompileError, match="plainest form"):
        configure(tiny("llama"))
    assert configure(tiny("llama")).qaic_plan.settings.cache.prefix_caching


def test_one_failure_that_passes_is_no_verdict(tiny, sdk, logged, monkeypatch):
    def failing_once(*arguments, stock=compiler.run_compiler):
        stock(*arguments)
        if len(sdk.compiles()) == 1:
            raise CompileError("No space left on device")

    monkeypatch.setattr(compiler, "run_compiler", failing_once)
    configure(tiny("gemma3"))
    assert len(sdk.compiles()) == 2 and not left_out(logged)


@pytest.mark.parametrize("formats", [{}, dict(mxfp6=True, mxint8=True)], ids=["fp16", "MX"])
def test_a_sound_card_passes_with_heads_of_a_real_size(formats, sdk, logged, tmp_path):
    sizes = dict(head_dim=256, global_head_dim=512, hidden_size=256)
    sdk.configure(fp16=True, exact_state=False, mxfp6_rule="ocp")
    configure(make_checkpoint(tmp_path / "model", "gemma4", **sizes), **keys(**formats))
    assert len(sdk.compiles()) == 1 and not left_out(logged)


def test_a_connector_that_lacks_slices_is_refused_before_the_compile(tiny, sdk):
    sdk.configure(slices="refused")
    role = KVTransferConfig(
        kv_connector="QaicConnector", kv_role="kv_producer", kv_port=free_port()
    )
    with pytest.raises(UnsupportedError, match="with kv_transfer_config, and passes it without"):
        configure(tiny("llama"), kv_transfer_config=role, **keys(preset="baseline"))
