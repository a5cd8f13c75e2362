"""A text whose output overflows fails alone, with the remedy."""

import pytest
import torch
from transformers import AutoTokenizer
from vllm import PoolingParams
from vllm.config import PoolerConfig
from vllm.exceptions import VLLMValidationError

from tests.checkpoints.edits import edit_tensors
from tests.engine.test_pooling import assert_close, keys
from tests.engines import engine
from tests.families import load_oracle, make_checkpoint
from tests.servers import FORK, serve
from vllm_qaic.graph.spec import ChunkedSpec

BAD, GOOD = [*range(10, 30), 7], [11, 12, 13]


def overflowing(folder, tokenizer, family, task, token=BAD[-1], **changes):
    """Its weights are finite, and one token's embedding makes them overflow."""
    model = make_checkpoint(folder, family, task=task, **changes)

    def enlarge(tensors):
        (table,) = (t for n, t in tensors.items() if "word_embed" in n or "embed_tokens" in n)
        table[token] = 3e38
        # This channel's distance from the mean overflows, in whatever order a norm adds up.
        table[token, 0] *= -1
        if family == "mistral":
            # Its norm would turn that into zeros. So only this token has the first channel, which
            # the first norm makes too large.
            table[:, 0] = 0
            table[token] = torch.eye(64)[0]
            tensors["layers.0.input_layernorm.weight"][0] = 3e38

    edit_tensors(model, enlarge)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(model)
    return model


def assert_only_the_bad_text_fails(llm, task, expected):
    prompts = [{"prompt_token_ids": tokens} for tokens in (GOOD, BAD, GOOD)]
    with pytest.raises(VLLMValidationError, match=r"at \[1\] failed.*node_precision_info"):
        llm.encode(prompts, pooling_task=task, use_tqdm=False)
    (result,) = llm.encode(prompts[0], PoolingParams(use_activation=False), pooling_task=task)
    assert_close(result.outputs.data, expected)


@pytest.mark.parametrize("task", ["embed", "token_embed", "token_classify"])
def test_whole_texts(task, tmp_path, byte_tokenizer):
    kind = task.replace("token_embed", "embed")
    model = overflowing(tmp_path, byte_tokenizer, "bert", kind)
    rows = load_oracle(model, kind)(torch.tensor([GOOD]))[0][0].detach()
    with engine(model, skip_tokenizer_init=False, pooler_config=PoolerConfig(task=task)) as llm:
        assert_only_the_bad_text_fails(llm, task, rows[0] if task == "embed" else rows)


def test_a_text_in_chunks_leaves_nothing_in_the_slot(
    tmp_path, backend, byte_tokenizer, monkeypatch
):
    monkeypatch.setattr("vllm_qaic.planner.shapes.DEFAULT_CONTEXT", 32)
    model = overflowing(tmp_path, byte_tokenizer, "mistral", "embed")
    rows = load_oracle(model, "embed")(torch.tensor([GOOD]))[0][0].detach()
    with engine(
        model, backend, runner="pooling", skip_tokenizer_init=False, **keys(prefill_seq_len=16)
    ) as llm:
        assert isinstance(llm.llm_engine.vllm_config.qaic_plan.spec, ChunkedSpec)
        assert_only_the_bad_text_fails(llm, "embed", rows[-1])


def test_a_rerankers_routes(tmp_path, byte_tokenizer):
    tokenizer = AutoTokenizer.from_pretrained(byte_tokenizer)
    model = overflowing(
        tmp_path, byte_tokenizer, "bert", "classify", *tokenizer.encode("!"), num_labels=1
    )
    with serve(model, ["--max-model-len=16"], FORK) as server, server.client() as http:
        for route in ("/rerank", "/score", "/classify", "/pooling"):
            body = dict(query="a", documents=["b", "c!"], input=["b", "c!"], queries="a")
            reply = http.post(route, json=body)
            assert reply.status_code == 400 and "node_precision_info" in reply.text
        (result,) = http.post("/classify", json=dict(input="b")).json()["data"]
    logits = load_oracle(model, "classify")(torch.tensor([tokenizer.encode("b")])).logits[0]
    assert_close(result["probs"], logits.detach().sigmoid())
