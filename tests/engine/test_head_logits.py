"""A broken head is only rejected, so each head's own logits are compared with an oracle's."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.devices import CHUNK
from tests.engines import ONE_PROCESS, engine, generate, keys
from tests.families import load_oracle, oracle_logprobs, random_tokens
from tests.heads import heads
from vllm_qaic.features.spec_decode.rejection_sampler import RejectionSampler

DRAFTS = 3
PROMPT = 2 * CHUNK + 3


def check(target, settings, tokens, expected, environ, monkeypatch, **own):
    """Draft the target's own text with some faults. `expected` gives the ids and their logits."""
    seen = []

    def draft(_, request, index, logits):
        position = len(request) + index
        seen.append((len(request), index, logits.copy()))
        return tokens[position] ^ (position % 5 == 0)

    monkeypatch.setattr(RejectionSampler, "sample_draft", draft)
    settings |= dict(num_speculative_tokens=DRAFTS, draft_sample_method="probabilistic")
    own = keys(adaptive_speculation=False, **own)
    with engine(target, environ | ONE_PROCESS, speculative_config=settings, **own) as llm:
        for hits in (False, True):
            seen.clear()
            (result,) = generate(llm, [tokens[:PROMPT]], max_tokens=len(tokens) - PROMPT)
            assert result.outputs[0].token_ids == tokens[PROMPT:]
            assert bool(result.num_cached_tokens) == hits
            # After a wrong draft the oracle's text is another.
            right = [row for row in seen if all((row[0] + at) % 5 for at in range(row[1]))]
            assert {index for _, index, _ in right} == {0, 1, 2} and len(right) < len(seen)
            for known, index, logits in right:
                ids, wanted = expected(known, index)
                assert np.isfinite(logits).sum() == len(wanted)
                np.testing.assert_allclose(logits[ids], wanted, atol=5e-3, rtol=0)
            # Other requests take every slot, so the prefix comes back from the host.
            with monkeypatch.context() as patch:
                patch.setattr(RejectionSampler, "sample_draft", lambda *_: 3)
                others = [random_tokens(CHUNK + 1, seed, vocab=90) for seed in range(5)]
                generate(llm, others, max_tokens=3)


@pytest.fixture
def on(exact_sdk):
    return lambda name: exact_sdk.environ | {"VLLM_QAIC_BACKEND": name}


@pytest.mark.parametrize(
    ("form", "name", "paged"),
    [("plain", "sim", False), ("normed", "sim", True), ("authors", "card", False)],
)
def test_eagle3_matches_speculators(form, name, paged, on, monkeypatch, tmp_path):
    fixture = load_file(heads.EAGLE3 / "logits.safetensors")
    head = heads.in_authors_form(tmp_path / "head") if form == "authors" else heads.EAGLE3 / form
    form = form.replace("authors", "plain")
    offsets = load_file(heads.EAGLE3 / form / "model.safetensors")["d2t"]
    ids = (offsets + torch.arange(len(offsets))).numpy()

    def expected(known, index):
        return ids, fixture[form][index, known - 2].numpy()

    settings = dict(method="eagle3", model=str(head))
    target = str(heads.EAGLE3 / "target")
    check(
        target,
        settings,
        fixture["tokens"].tolist(),
        expected,
        on(name),
        monkeypatch,
        paged_kv=paged,
    )


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("eagle", "sim"),
        ("deepseek-v3", "sim"),
        ("qwen3.5", "card"),
        ("glm4_moe", "sim"),
        ("qwen3-next", "sim"),
        ("eagle3-qwen3", "sim"),
    ],
)
def test_other_heads_match_transformers(family, name, on, monkeypatch, tmp_path):
    make = {"eagle": heads.eagle, "eagle3-qwen3": heads.eagle3_of_qwen3}.get(family)
    target, settings, head = make(tmp_path) if make else heads.mtp(tmp_path, family)
    oracle = load_oracle(target)
    tokens = random_tokens(PROMPT)
    for _ in range(20):
        tokens.append(int(oracle_logprobs(oracle, tokens)[-1].argmax()))

    def expected(known, index):
        return slice(None), heads.head_logits(oracle, head, tokens, known, index)

    check(target, settings, tokens, expected, on(name), monkeypatch)
