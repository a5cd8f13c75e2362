"""Pooling engines, against sentence-transformers."""

import contextlib
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer, models
from transformers import AutoTokenizer
from vllm import EngineArgs, PoolingParams
from vllm.config import PoolerConfig
from vllm.exceptions import VLLMValidationError

from tests.checkpoints.edits import set_config
from tests.engines import engine
from tests.families import VOCAB, load_oracle, make_checkpoint, random_tokens
from tests.server.bodies import Bodies, assert_no_server_error
from tests.servers import FORK, serve
from vllm_qaic.errors import ConfigError, QaicCompilationComplete
from vllm_qaic.features.pooling.head import Head

MINILM, MPNET = (f"sentence-transformers/all-{n}-v2" for n in ("MiniLM-L6", "mpnet-base"))
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["", "A cat sleeps.", "Кошка спит. 猫が寝ている。", "Far too long a text. " * 200, " "]
TRUNCATE = dict(tokenization_kwargs=dict(truncate_prompt_tokens=-1), use_tqdm=False)
NO_FLAGS = dict(skip_tokenizer_init=False, max_model_len=None, max_num_seqs=None)


def keys(**overrides):
    return dict(additional_config={"override_qaic_config": overrides})


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)


def embed(llm, prompts, **arguments):
    return [result.outputs.embedding for result in llm.embed(prompts, **arguments)]


@pytest.mark.parametrize("model", [MINILM, MPNET])
def test_real_embedders_need_no_option(model):
    with engine(model, **NO_FLAGS) as llm:
        assert_close(embed(llm, TEXTS, **TRUNCATE), SentenceTransformer(model).encode(TEXTS))
        (score,) = llm.score(TEXTS[1], TEXTS[1], use_tqdm=False)
        assert_close(score.outputs.score, 1)
        with pytest.raises(ValueError, match=r'PoolerConfig\(task="token_embed"\)'):
            llm.encode("a", pooling_task="token_embed")
        with pytest.raises(VLLMValidationError, match="This engine's task is embed"):
            llm.llm_engine.add_request("bare", "a", PoolingParams(task="token_embed"))


@pytest.fixture(scope="module")
def http():
    with serve(RERANKER, environ=FORK) as server, server.client() as http:
        yield http
        assert http.get("/health").is_success


@pytest.fixture(scope="module")
def bodies(http):
    return Bodies(http.get("/openapi.json").json())


@pytest.mark.parametrize("route", ["/rerank", "/score", "/classify", "/pooling"])
@given(data=st.data())
def test_any_body_gets_a_200_or_a_4xx(http, bodies, route, data):
    valid = dict(model=RERANKER, input="a", query="a", documents=["b"], text_1="a", text_2="b")
    assert_no_server_error(http, route, data.draw(bodies.of(route, valid)))


def test_a_real_reranker_by_the_servers_routes(http):
    query, oracle = "Who is asleep?", CrossEncoder(RERANKER)
    expected = oracle.predict([(query, text) for text in TEXTS[1:]])
    body = dict(model=RERANKER, query=query, documents=TEXTS[1:])
    assert http.post("/rerank", json=body).status_code == 400
    ranked = http.post("/rerank", json=body | dict(truncate_prompt_tokens=-1)).json()["results"]
    assert_close([r["relevance_score"] for r in ranked], [expected[r["index"]] for r in ranked])
    scored = http.post("/score", json=dict(text_1=query, text_2=TEXTS[1])).json()
    assert_close(scored["data"][0]["score"], expected[0])
    assert http.post("/classify", json=dict(input=[[10**6]])).status_code == 400
    assert http.post("/classify", json=dict(input=query)).json()["data"][0]["num_classes"] == 1
    by_token = http.post("/pooling", json=dict(input=query, task="token_classify"))
    assert "--pooler-config.task token_classify" in by_token.json()["error"]["message"]


def stacked(folder, byte_tokenizer, family, *more):
    base = make_checkpoint(folder / "base", family, task="embed")
    AutoTokenizer.from_pretrained(byte_tokenizer, model_max_length=64).save_pretrained(base)
    oracle = SentenceTransformer(modules=[models.Transformer(base), *more])
    oracle.save(str(folder / "model"), create_model_card=False)
    return str(folder / "model"), oracle


def test_a_decoder_with_dense_layers(tmp_path, byte_tokenizer):
    modules = (models.Pooling(64, "mean"), models.Dense(64, 24))
    model, oracle = stacked(tmp_path, byte_tokenizer, "qwen3", *modules)
    with engine(model, skip_tokenizer_init=False) as llm:
        assert_close(embed(llm, TEXTS[1:3]), oracle.encode(TEXTS[1:3]))


def test_a_reranker_keeps_the_activation_that_it_was_saved_with(tmp_path):
    CrossEncoder(RERANKER, activation_fn=torch.nn.Sigmoid()).save(str(tmp_path))
    # vLLM would let this decide.
    set_config(tmp_path, problem_type="regression")
    config = EngineArgs(str(tmp_path)).create_engine_config()
    score = Head(config.model_config, config.qaic_pooling).finish(
        np.float32([-1.5]), [1], PoolingParams(use_activation=True)
    )
    assert_close(score, CrossEncoder(str(tmp_path)).activation_fn(torch.tensor([-1.5])))


def test_pooling_that_is_not_built_is_named(tmp_path, byte_tokenizer):
    model, _ = stacked(tmp_path, byte_tokenizer, "bert", models.Pooling(64, "mean_sqrt_len_tokens"))
    with pytest.raises(ConfigError, match="mean_sqrt_len_tokens"):
        EngineArgs(model).create_engine_config()


def test_the_vendors_keys_and_bad_requests(tiny, backend, byte_tokenizer):
    model, tokens = tiny("bert", "embed"), [random_tokens(n) for n in (1, 8, 9, 64)]
    prompts = [{"prompt_token_ids": ids} for ids in tokens]
    states = [load_oracle(model, "embed")(torch.tensor([ids]))[0][0].detach() for ids in tokens]
    settings = keys(pooling_device="cpu", pooling_method="max", embed_seq_len="8,64", normalize=0)
    with engine(
        model, backend, tokenizer=byte_tokenizer, skip_tokenizer_init=False, **settings
    ) as llm:
        for bad, params in (([VOCAB], None), ([5], PoolingParams(extra_kwargs={"odd": 1}))):
            with pytest.raises((VLLMValidationError, ValueError), match=r"vocabulary|odd"):
                llm.embed({"prompt_token_ids": bad}, pooling_params=params)
        assert_close(embed(llm, prompts), [rows.amax(0) for rows in states])
        (unit,) = embed(llm, prompts[1], pooling_params=PoolingParams(use_activation=True))
        assert_close(unit, torch.nn.functional.normalize(states[1].amax(0), dim=0))


def test_a_compiled_classifier_is_served_from_its_folder(tiny, sdk):
    model, tokens = tiny("roberta", "classify"), random_tokens(127)
    settings = dict(max_model_len=None, pooler_config=PoolerConfig(task="classify"))
    with pytest.raises(QaicCompilationComplete) as done, contextlib.ExitStack() as stack:
        stack.enter_context(engine(model, sdk.environ, **settings | keys(compile_only=True)))
    folder = done.value.folder
    assert json.loads((folder / "program.json").read_text())["spec"]["task"] == "classify"
    # With no description, it is like a program from the vendor's tools.
    (folder / "program.json").unlink()
    with engine(model, sdk.environ, **settings | keys(qpc_path=str(folder), task="score")) as llm:
        context = llm.llm_engine.model_config.max_model_len
        (result,) = llm.classify({"prompt_token_ids": tokens[:context]})
    expected = load_oracle(model, "classify")(torch.tensor([tokens[:context]])).logits[0].detach()
    assert_close(result.outputs.probs, expected.softmax(0))


@pytest.mark.parametrize(
    ("length", "listed", "lengths"),
    [
        (256, None, [16, 32, 64, 128, 256]),
        (512, None, [32, 64, 128, 256, 512]),
        (4096, None, [32, 128, 512, 1024, 4096]),
        (512, [8, 16, 32, 64, 128], [8, 16, 32, 64, 128, 512]),
    ],
)
def test_only_a_list_gives_more_than_five_lengths(tmp_path, logged, length, listed, lengths):
    settings = dict(max_model_len=length)
    settings |= keys(embed_seq_len=listed) if listed else {}
    model = make_checkpoint(tmp_path, "bert", task="embed", max_position_embeddings=length)
    config = EngineArgs(model, **settings).create_engine_config()
    shapes = config.qaic_plan.spec.shapes
    assert sorted({shape.seq_len for shape in shapes}) == lengths
    assert len(shapes) <= 2 * len(lengths)
    assert any("fewer sizes in embed_seq_len" in line for line in logged()) == bool(listed)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (keys(embed_seq_len=[32, 4096]), "embed_seq_len"),
        (keys(softmax=True), "softmax"),
        (dict(enable_lora=True), "enable_lora"),
        (dict(pooler_config=PoolerConfig(task="token_classify")), "tasks"),
    ],
)
def test_a_bad_setting_is_named(tiny, arguments, named):
    with pytest.raises(ConfigError, match=named):
        EngineArgs(tiny("bert", "embed"), **arguments).create_engine_config()
