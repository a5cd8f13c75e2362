"""Prompts, similarities and ColBERT's markers, against sentence-transformers."""

import dataclasses
import json
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import MultiVectorEncoder, SentenceTransformer, models
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from transformers import BertTokenizer
from vllm import PoolingParams
from vllm.exceptions import VLLMValidationError

from tests.checkpoints.edits import configure, set_config
from tests.engine.test_pooling import assert_close, embed, keys
from tests.engines import engine
from tests.families import make_checkpoint
from tests.models.heads import with_head
from tests.servers import FORK, serve
from vllm_qaic.errors import ConfigError, QaicCompilationComplete
from vllm_qaic.features.pooling.head import Head
from vllm_qaic.features.pooling.layout import LAYOUT
from vllm_qaic.features.pooling.modules import Modules
from vllm_qaic.features.pooling.similarity import OF_VECTORS

GENERAL = "config_sentence_transformers.json"
PROMPTS = {"query": "ask: ", "document": "see this: "}
TEXTS = ["A cat, asleep.", "", "It rains!"]
QUERIES = ["Who?", "Who is it that sleeps here?"]
DOCUMENTS = ["A cat, asleep.", "No one does, as far as I can tell from here."]
TEXT_ENGINE = dict(skip_tokenizer_init=False, max_model_len=None)


@pytest.fixture(scope="module")
def word_pieces(tmp_path_factory):
    """BERT's kind of tokenizer, which splits [unused0] though it has that token."""
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", "[unused1]"]
    vocabulary = {token: n for n, token in enumerate([*special, *letters, *string.punctuation])}
    folder = tmp_path_factory.mktemp("word-pieces")
    BertTokenizer(vocabulary, model_max_length=64).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def body(tmp_path_factory, word_pieces):
    folder = make_checkpoint(tmp_path_factory.mktemp("body"), "bert", task="embed")
    return str(shutil.copytree(word_pieces, folder, dirs_exist_ok=True))


def embedder(folder, body, include_prompt):
    modules = [models.Transformer(body), models.Pooling(64, "mean", include_prompt=include_prompt)]
    saved = dict(prompts=PROMPTS, default_prompt_name="query", similarity_fn_name="dot")
    oracle = SentenceTransformer(modules=modules, **saved)
    oracle.save(str(folder), create_model_card=False)
    return str(folder), oracle


def scores(llm, first, second):
    return [result.outputs.score for result in llm.score(first, second, use_tqdm=False)]


def named(name):
    return PoolingParams(extra_kwargs={"prompt_name": name})


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_default_prompt_and_dot_similarity(include_prompt, tmp_path, body):
    model, oracle = embedder(tmp_path, body, include_prompt)
    vectors = oracle.encode(TEXTS)
    with engine(model, **TEXT_ENGINE) as llm:
        assert_close(embed(llm, TEXTS), vectors)
        assert_close(scores(llm, TEXTS[0], TEXTS), oracle.similarity(vectors[:1], vectors)[0])
        as_documents = embed(llm, TEXTS, pooling_params=named("document"))
        assert_close(as_documents, oracle.encode_document(TEXTS))
        ids = {"prompt_token_ids": oracle.tokenizer.encode(TEXTS[0])}
        assert_close(embed(llm, ids), oracle.encode(TEXTS[:1], prompt=""))
        for prompt, params, told in (
            ("a", named("passage"), "not among"),
            (ids, named("query"), "applies to a text"),
            (ids, PoolingParams(extra_kwargs={LAYOUT: {"prompt": 3}}), "malformed"),
        ):
            with pytest.raises(VLLMValidationError, match=told):
                embed(llm, prompt, pooling_params=params)


def test_a_key_leaves_the_prompt_to_the_caller(tmp_path, body):
    model, oracle = embedder(tmp_path, body, include_prompt=False)
    with engine(model, **TEXT_ENGINE | keys(add_prompt=False)) as llm:
        assert_close(embed(llm, TEXTS), oracle.encode(TEXTS, prompt=""))
        assert_close(embed(llm, [PROMPTS["query"] + text for text in TEXTS]), oracle.encode(TEXTS))


def test_an_embedders_routes(tmp_path, body):
    model, oracle = embedder(tmp_path, body, include_prompt=False)
    vectors, documents = oracle.encode(TEXTS), oracle.encode_document(TEXTS)
    with serve(model, ["--max-model-len=32"], FORK) as server, server.client() as http:
        for more, expected in (({}, vectors), (dict(prompt_name="document"), documents)):
            reply = http.post("/v1/embeddings", json=dict(input=TEXTS) | more).json()
            assert_close([entry["embedding"] for entry in reply["data"]], expected)
        asked = dict(model=model, texts=TEXTS, input_type="document")
        assert_close(http.post("/v2/embed", json=asked).json()["embeddings"]["float"], documents)
        reply = http.post("/score", json=dict(text_1=TEXTS, text_2=TEXTS[::-1])).json()
    expected = oracle.similarity_pairwise(vectors, vectors[::-1].copy())
    assert_close([entry["score"] for entry in reply["data"]], expected)


def test_a_program_that_would_pool_the_prompt_is_refused(tmp_path, body):
    model, _ = embedder(tmp_path, body, include_prompt=True)
    with pytest.raises(QaicCompilationComplete) as done:
        configure(model, **keys(compile_only=True))
    set_config(model, "1_Pooling/config.json", include_prompt=False)
    for settings in (keys(qpc_path=str(done.value.folder)), keys(pooling_device="qaic")):
        with pytest.raises(ConfigError, match="include_prompt=false"):
            configure(model, **settings)


@pytest.mark.parametrize("first", [2, 5])
@pytest.mark.parametrize(
    ("method", "mode"),
    {"CLS": "cls", "MEAN": "mean", "WEIGHTED_MEAN": "weightedmean", "LAST": "lasttoken"}.items(),
)
def test_each_method_leaves_the_prompt_out(method, mode, first, body):
    states, tokens = torch.randn(1, 5, 8, generator=torch.manual_seed(0)), [5, 6, 7, 8, 9]
    given = dict(token_embeddings=states, attention_mask=torch.ones(1, 5), prompt_length=first)
    expected = models.Pooling(8, mode, include_prompt=False)(given)["sentence_embedding"][0]
    params = PoolingParams(task="embed", extra_kwargs={LAYOUT: {"prompt": tokens[:first]}})
    config = configure(body)
    head = Head(
        config.model_config,
        dataclasses.replace(config.qaic_pooling, method=method, modules=Modules()),
    )
    assert_close(head.finish(states[0].numpy(), tokens, params), expected)


@pytest.mark.parametrize("name", SentenceTransformer.SUPPORTED_SIMILARITY_FN_NAMES)
def test_each_similarity(name, tmp_path, body):
    model, oracle = embedder(tmp_path, body, include_prompt=True)
    set_config(model, GENERAL, similarity_fn_name=name)
    first, second = oracle.encode(TEXTS[:2], convert_to_tensor=True)
    ours = OF_VECTORS[configure(model).qaic_plan.settings.pooling.modules.similarity](first, second)
    assert_close(ours, SentenceTransformer(model).similarity(first, second)[0, 0])


def stanford(folder, body):
    shapes = {"linear.weight": (24, 64)}
    model, *_ = with_head(folder, "bert", "HF_ColBERT", "bert.", shapes, body)
    Path(model, "artifact.metadata").write_text(json.dumps(dict(query_maxlen=12, doc_maxlen=20)))
    return model


def projection():
    return models.Dense(64, 24, False, torch.nn.Identity(), module_input_name="token_embeddings")


def pylate(folder, body):
    transformer = models.Transformer(body)
    transformer.tokenizer.add_tokens(["[Q] ", "[D] "])
    MultiVectorEncoder(modules=[transformer, projection()]).save(str(folder))
    # PyLate leaves here the length of the last text that it encoded.
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 11, "do_lower_case": false}'
    )
    saved = dict(model_type="ColBERT", similarity_fn_name="MaxSim", skiplist_words=[",", "a"])
    saved |= dict(query_prefix="[Q] ", document_prefix="[D] ", attend_to_expansion_tokens=True)
    (folder / GENERAL).write_text(json.dumps(saved | dict(query_length=12, document_length=20)))
    return str(folder)


def native(folder, body):
    expansion = dict(strategy="min", length=12, token="[unused1]")
    modules = [
        models.Transformer(body, query_expansion=expansion, query_length=16),
        projection(),
        MultiVectorMask(["?", "."], skiplist_tasks=["query", "document"]),
    ]
    oracle = MultiVectorEncoder(modules=modules, prompts=PROMPTS, similarity_fn_name="meanmaxsim")
    oracle.save(str(folder))
    return str(folder)


@pytest.mark.parametrize("save", [stanford, pylate, native])
def test_late_interaction(save, tmp_path, body):
    model = save(tmp_path, body)
    oracle = MultiVectorEncoder(model)
    queries, documents = oracle.encode_query(QUERIES), oracle.encode_document(DOCUMENTS)
    with engine(model, **TEXT_ENGINE) as llm:
        for query, row in zip(QUERIES, oracle.similarity(queries, documents), strict=True):
            assert_close(scores(llm, query, DOCUMENTS), row)
        for texts, params, expected in (
            (QUERIES[:1], named("query"), queries[:1]),
            (QUERIES[1:], named("query"), queries[1:]),
            (DOCUMENTS, named("document"), documents),
            (["a, b."], None, oracle.encode(["a, b."])),
        ):
            results = llm.encode(texts, params, pooling_task="token_embed", use_tqdm=False)
            assert_close(np.concatenate([r.outputs.data for r in results]), torch.cat(expected))
    with pytest.raises(ConfigError, match="pads each query to 12"):
        configure(model, max_model_len=8)
