"""Pooling by token, heads on the host, and long texts, against transformers."""

import pytest
import torch
from sentence_transformers import models
from transformers import AutoTokenizer
from vllm import EngineArgs, PoolingParams
from vllm.config import PoolerConfig
from vllm.exceptions import VLLMValidationError

from tests.engine.test_pooling import NO_FLAGS, TEXTS, assert_close, embed, keys, stacked
from tests.engines import engine
from tests.families import Family, load_oracle, make_checkpoint, random_tokens
from tests.models.heads import with_head
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.spec import ChunkedSpec

QWEN2 = Family("", "qwen2")
NER = "dslim/bert-base-NER"
RERANKER = dict(
    architectures=["Qwen3ForSequenceClassification"],
    classifier_from_token=["n", "y"],
    is_original_qwen3_reranker=True,
)


def encode(llm, tokens, task, **params):
    prompt = {"prompt_token_ids": tokens}
    given = PoolingParams(**params)
    return llm.encode(prompt, given, pooling_task=task, use_tqdm=False)[0].outputs.data


def test_real_token_classification():
    tokenizer = AutoTokenizer.from_pretrained(NER)
    oracle = load_oracle(NER, "token_classify")
    tokens = tokenizer.encode("Ada Lovelace lived in London.")
    with engine(NER, **NO_FLAGS | dict(max_model_len=16)) as llm:
        actual = encode(llm, tokens, "token_classify")
    assert_close(actual, oracle(torch.tensor([tokens])).logits[0].softmax(1).detach())
    assert {"B-PER", "B-LOC"} <= {oracle.config.id2label[int(n)] for n in actual.argmax(1)}


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_an_encoders_classifier_scores_each_token(family, tiny):
    model, tokens = tiny(family, "classify"), random_tokens(9)
    oracle = load_oracle(model, "classify").requires_grad_(False)
    states = oracle.base_model(torch.tensor([tokens]))[0][0]
    # RoBERTa's classifier reads the first token of each row.
    expected = oracle.classifier(states[:, None]).reshape(len(tokens), -1).softmax(1)
    with engine(model, pooler_config=PoolerConfig(task="token_classify")) as llm:
        prompt, params = {"prompt_token_ids": tokens}, PoolingParams(task="token_classify")
        (result,) = llm.encode(prompt, params, pooling_task="token_classify")
    assert_close(result.outputs.data, expected)


def test_a_reranker_scores_by_two_rows_of_its_lm_head(tiny, byte_tokenizer):
    tokens = random_tokens(30)
    no, yes = AutoTokenizer.from_pretrained(byte_tokenizer).convert_tokens_to_ids(["n", "y"])
    logits = load_oracle(tiny("qwen3"))(torch.tensor([tokens])).logits[0, -1].detach()
    settings = dict(runner="pooling", hf_overrides=RERANKER, tokenizer=byte_tokenizer)
    with engine(tiny("qwen3"), skip_tokenizer_init=False, **settings) as llm:
        assert_close(encode(llm, tokens, "classify"), logits[[no, yes]].softmax(0)[1:])
    misspelt = settings | dict(hf_overrides=RERANKER | dict(classifier_from_token=["no", "yes"]))
    with pytest.raises(ConfigError, match="'no', which is no token"):
        EngineArgs(tiny("qwen3"), **misspelt).create_engine_config()


@pytest.mark.parametrize(("kind", "labels"), [("Reward", 1), ("ProcessReward", 2)])
def test_reward_models(kind, labels, tmp_path, byte_tokenizer):
    shapes = {"score.0.weight": (64, 64), "score.0.bias": (64,)}
    shapes |= {"score.2.weight": (labels, 64), "score.2.bias": (labels,)}
    name = f"Qwen2For{kind}Model"
    model, states, head = with_head(tmp_path, QWEN2, name, "model.", shapes, byte_tokenizer)
    tokens = [*random_tokens(25), 2, 9, 2]
    inner = (states(tokens) @ head["score.0.weight"].T + head["score.0.bias"]).relu()
    scores = inner @ head["score.2.weight"].T + head["score.2.bias"]
    by_step = dict(pooler_config=PoolerConfig(step_tag_id=2)) if labels == 2 else {}
    with engine(model, runner="pooling", skip_tokenizer_init=False, **by_step) as llm:
        actual = encode(llm, tokens, "token_classify")
        assert_close(actual, scores[[25, 27]].softmax(1) if by_step else scores)
        with pytest.raises((VLLMValidationError, ValueError), match="returned_token_ids"):
            encode(llm, tokens, "token_classify", returned_token_ids=[2])


def test_weighted_mean(tmp_path, byte_tokenizer):
    model, oracle = stacked(tmp_path, byte_tokenizer, "qwen3", models.Pooling(64, "weightedmean"))
    with engine(model, skip_tokenizer_init=False) as llm:
        assert_close(embed(llm, TEXTS[1:3]), oracle.encode(TEXTS[1:3]))


@pytest.mark.parametrize(("method", "name"), [("last", "card"), ("mean", "sim")])
def test_a_long_text_runs_in_chunks(method, name, tmp_path, sdk, byte_tokenizer, monkeypatch):
    monkeypatch.setattr("vllm_qaic.planner.shapes.DEFAULT_CONTEXT", 32)
    monkeypatch.setattr("vllm_qaic.planner.pooling._CHUNKED_CONTEXTS", (32,))
    model = make_checkpoint(tmp_path / "model", "mistral", task="embed")
    oracle = load_oracle(model, "embed")
    texts = [random_tokens(length) for length in (64, 1, 16, 17, 33)]
    settings = keys(pooling_method=method, prefill_seq_len=16, normalize=False)
    settings |= dict(tokenizer=byte_tokenizer, skip_tokenizer_init=False)
    environ = sdk.environ | {"VLLM_QAIC_BACKEND": name}
    with engine(model, environ, runner="pooling", **settings) as llm:
        spec = llm.llm_engine.vllm_config.qaic_plan.spec
        actual = embed(llm, [{"prompt_token_ids": ids} for ids in texts], use_tqdm=False)
    assert isinstance(spec, ChunkedSpec) and spec.chunk == 16
    states = (oracle(torch.tensor([ids]))[0][0].detach() for ids in texts)
    assert_close(actual, [rows[-1] if method == "last" else rows.mean(0) for rows in states])
