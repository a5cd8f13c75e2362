"""DFlash and DSpark. A broken draft is only rejected, so its own logits are compared too."""

import contextlib
import json
from unittest import mock

import numpy as np
import pytest
import torch
from vllm import EngineArgs

from tests.adapters import adapted_oracle, make_adapter
from tests.checkpoints.edits import edit_tensors
from tests.devices import CHUNK
from tests.engine.test_disaggregation import consume, role, was_transferred
from tests.engines import (
    ONE_PROCESS,
    TINY_ENGINE,
    assert_logprobs_match,
    counter,
    engine,
    generate,
    keys,
)
from tests.families import load_oracle, make_checkpoint, oracle_logprobs, random_tokens
from tests.heads.blocks import block_draft
from tests.heads.heads import eagle3_for
from tests.services import free_port
from vllm_qaic.errors import QaicError
from vllm_qaic.features.spec_decode.block_proposer import BlockProposer
from vllm_qaic.planner import drafts as draft_plans

PROMPT = 2 * CHUNK + 3
SLIDING = dict(
    layer_types=["sliding_attention", "full_attention"], sliding_window=8, use_sliding_window=True
)


@contextlib.contextmanager
def watched(tokens):
    """Yields each block's known tokens, logits and drafts. It drafts `tokens`, with faults."""
    seen, last = [], []
    choose_shapes = draft_plans.choose_head_shapes
    propose, run = BlockProposer.propose, BlockProposer._run_blocks

    def with_logits(*args):
        shapes = choose_shapes(*args)
        # Besides the engine's own shapes, one whose logits come back.
        return (
            *shapes,
            *(s._replace(sampled=False) for s in shapes if s.batch_size == 1 < s.num_logits),
        )

    def run_twice(self, rows):
        if len(rows) == 1:
            with mock.patch.object(
                self, "_steps", [self._steps[0]._replace(sampled=False, batch_size=1)]
            ):
                last[:] = run(self, rows).logits.copy()
        return run(self, rows)

    def draft(self, requests, limits):
        found = propose(self, requests, limits)
        if len(requests) != 1 or requests[0].prompt != tokens[:PROMPT] or not found[0]:
            return found
        known = len(requests[0])
        seen.append((known, np.array(last), found[0]))
        return [[tokens[at] ^ (at % 5 == 0) for at in range(known, known + limits[0])]]

    with (
        mock.patch.object(draft_plans, "choose_head_shapes", with_logits),
        mock.patch.multiple(BlockProposer, propose=draft, _run_blocks=run_twice),
    ):
        yield seen


def greedy_text(oracle):
    tokens = random_tokens(PROMPT)
    for _ in range(20):
        tokens.append(int(oracle_logprobs(oracle, tokens)[-1].argmax()))
    return tokens


def assert_blocks_match(seen, draft, oracle, tokens, tolerance=5e-3):
    # Some steps followed a rejection, and some a block that was accepted whole.
    assert {1, 4} <= set(np.diff([known for known, _, _ in seen]))
    for known, logits, drafts in seen:
        expected = draft.logits(oracle, tokens[:known])
        np.testing.assert_allclose(logits[-len(expected) :], expected, atol=tolerance, rtol=0)
        assert drafts == draft.ids[expected.argmax(-1)].tolist()[: len(drafts)]


@pytest.mark.parametrize(
    ("form", "name", "family", "fields", "settings"),
    [
        ("z-lab", "sim", "llama", SLIDING, {}),
        ("deepseek", "card", "llama", {}, {}),
        ("specforge", "sim", "qwen3.5", {}, {}),
        ("speculators-dflash", "sim", "llama", {}, dict(paged_kv=True)),
        ("speculators-dspark", "reference", "llama", SLIDING, dict(paged_kv=True)),
    ],
)
def test_each_form_matches_its_authors(
    form, name, family, fields, settings, tiny, exact_sdk, tmp_path
):
    target, oracle = tiny(family), load_oracle(tiny(family))
    draft = block_draft(target, tmp_path / "draft", form, **fields)
    tokens = greedy_text(oracle)
    environ = exact_sdk.environ | ONE_PROCESS | {"VLLM_QAIC_BACKEND": name}
    arguments = keys(adaptive_speculation=False, **settings) | dict(enable_prefix_caching=True)
    with (
        watched(tokens) as seen,
        engine(target, environ, speculative_config=draft.settings, **arguments) as llm,
    ):
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        for hits in (False, True):
            seen.clear()
            (result,) = generate(llm, [tokens[:PROMPT]], max_tokens=len(tokens) - PROMPT)
            assert result.outputs[0].token_ids == tokens[PROMPT:]
            assert bool(result.num_cached_tokens) == hits
            assert_blocks_match(seen, draft, oracle, tokens)
            # Other requests take every slot, and draft in one batch up to the context's end.
            others = [random_tokens(n, seed) for seed, n in enumerate((1, 5, CHUNK + 1, 9, 58))]
            for other in generate(llm, others, max_tokens=6, logprobs=1):
                assert_logprobs_match(other, oracle)


def test_states_and_a_projection_beyond_fp16_give_the_same_drafts(tmp_path, logged):
    """As in Qwen3, the target's states are near fp16's limit. Their projection is far beyond it."""
    target = make_checkpoint(tmp_path / "target")
    edit_tensors(target, lambda tensors: tensors["model.embed_tokens.weight"][:, 0].fill_(100))
    oracle = load_oracle(target)
    draft = block_draft(target, tmp_path / "draft", "deepseek")
    draft.model.fc.weight.data[:, 0] = 700 * torch.randn(len(draft.model.fc.weight)).sign()
    edit_tensors(tmp_path / "draft", lambda t: t.update({"fc.weight": draft.model.fc.weight.data}))
    environ = ONE_PROCESS | {"VLLM_QAIC_BACKEND": "reference", "VLLM_QAIC_REFERENCE_FP16": "1"}
    tokens = greedy_text(oracle)
    with (
        watched(tokens) as seen,
        engine(
            target, environ, speculative_config=draft.settings, **keys(adaptive_speculation=False)
        ) as llm,
    ):
        generate(llm, [tokens[:PROMPT]], max_tokens=3)
    known, logits, _ = seen[0]
    np.testing.assert_allclose(logits[0], draft.logits(oracle, tokens[:known])[0], atol=0.05)
    assert "overflow" not in str(logged())


def test_useless_drafts_pause_and_change_no_answer(tiny, tmp_path):
    """With default settings, and with the method guessed from the folder's name."""
    target = tiny("llama")
    settings = block_draft(target, tmp_path / "my-dflash").settings
    del settings["method"]
    with engine(target, speculative_config=settings, disable_log_stats=False) as llm:
        results = generate(
            llm, [random_tokens(5, seed) for seed in range(8)], max_tokens=50, logprobs=1
        )
        assert counter(llm, "spec_decode_num_drafts") < 0.25 * 8 * 50
    for result in results:
        assert_logprobs_match(result, load_oracle(target))


@pytest.mark.parametrize(
    ("form", "saved", "settings", "message"),
    [
        ("deepseek", dict(markov_head_type="rnn"), {}, "markov_head_type='rnn'"),
        ("deepseek", dict(target_layer_ids=[1, 9]), {}, "trained for it"),
        ("deepseek", dict(hidden_size=32), {}, "hidden_size=32"),
        ("deepseek", {}, dict(draft_sample_method="probabilistic"), "no probabilities"),
        ("deepseek", {}, dict(dspark_draft_topk=4), "dspark_draft_topk"),
        ("specforge", dict(architectures=["DFlashDraftModel"]), dict(method="dflash"), "to dspark"),
        ("z-lab", dict(architectures=["DFlash2DraftModel"]), {}, "DFlash2DraftModel"),
        ("z-lab", dict(block_size=1), {}, "no room for a draft"),
        ("z-lab", dict(block_size="16"), {}, "bad block_size"),
        ("z-lab", dict(output_multiplier=0.5), {}, "output_multiplier"),
        ("z-lab", dict(mask_embedding=True), {}, "mask_embedding.pt"),
    ],
)
def test_what_is_not_served_is_named(form, saved, settings, message, tiny, tmp_path):
    draft = block_draft(tiny("llama"), tmp_path, form)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | saved))
    if "mask_embedding" in saved:
        torch.save({}, tmp_path / "mask_embedding.pt")
    arguments = EngineArgs(
        tiny("llama"), **TINY_ENGINE, speculative_config=draft.settings | settings
    )
    with pytest.raises(QaicError, match=message):
        arguments.create_engine_config()


@pytest.mark.parametrize("paged", [False, True])
def test_a_consumer_drafts_from_its_producers_state(paged, tiny, tmp_path, logged):
    target, oracle = tiny("llama"), load_oracle(tiny("llama"))
    draft = block_draft(target, tmp_path / "draft", "deepseek")
    tokens, port = greedy_text(oracle), free_port()
    drafting = dict(speculative_config=draft.settings)
    producing = role("kv_producer", port) | keys(prefill_only=True, paged_kv=paged)
    consuming = role("kv_consumer", port, wait_seconds=20)
    consuming |= keys(adaptive_speculation=False, paged_kv=paged)
    with watched(tokens) as seen, engine(target, ONE_PROCESS, **consuming, **drafting) as consumer:
        with engine(target, ONE_PROCESS, **producing, **drafting) as producer:
            assert_logprobs_match(
                generate(producer, [tokens[:PROMPT]], max_tokens=3, logprobs=1)[0], oracle
            )
            (result,) = consume(consumer, [tokens[:PROMPT]], len(tokens) - PROMPT)
        assert was_transferred(result) and result.outputs[0].token_ids == tokens[PROMPT:]
        assert_blocks_match(seen, draft, oracle, tokens)
        assert "has not computed" not in str(logged())


def test_either_side_of_a_hand_off_may_lack_the_head(tiny, tmp_path, logged):
    target, port = tiny("llama"), free_port()
    drafting = dict(
        speculative_config=dict(
            method="eagle3", model=eagle3_for(target, tmp_path), num_speculative_tokens=2
        )
    )
    for seed, (first, second) in enumerate([(drafting, {}), ({}, drafting)]):
        prompts = [random_tokens(PROMPT, seed)]
        with (
            engine(
                target, **role("kv_producer", port), **keys(prefill_only=True), **first
            ) as producer,
            engine(target, **role("kv_consumer", port, wait_seconds=20), **second) as consumer,
        ):
            generate(producer, prompts, max_tokens=1)
            (result,) = consume(consumer, prompts, 8)
        assert was_transferred(result)
        assert_logprobs_match(result, load_oracle(target))
        assert ("has not computed" in str(logged())) == bool(second)


def test_with_an_adapter_the_draft_reads_the_adapted_states(tiny, tmp_path):
    target = tiny("llama")
    lora = make_adapter(tmp_path / "adapter", target)
    oracle = adapted_oracle(target, lora)
    draft, tokens = block_draft(target, tmp_path / "draft"), greedy_text(oracle)
    arguments = keys(adaptive_speculation=False) | dict(enable_lora=True)
    with (
        watched(tokens) as seen,
        engine(target, ONE_PROCESS, speculative_config=draft.settings, **arguments) as llm,
    ):
        (result,) = generate(llm, [tokens[:PROMPT]], loras=lora, max_tokens=len(tokens) - PROMPT)
    assert result.outputs[0].token_ids == tokens[PROMPT:]
    assert_blocks_match(seen, draft, oracle, tokens)


def test_more_drafts_than_a_block_has_are_not_compiled_for(tiny, tmp_path):
    settings = block_draft(tiny("llama"), tmp_path, drafts=12).settings
    config = EngineArgs(
        tiny("llama"), **TINY_ENGINE, speculative_config=settings
    ).create_engine_config()
    assert config.speculative_config.num_speculative_tokens == 7
    assert {s.seq_len for s in config.qaic_plan.spec.shapes if s.batch_size > 1} == {1, 8}
