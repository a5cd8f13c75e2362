"""An embedder, against transformers on the host."""

import torch

from tests.e2e.shared import FILLER, PROMPTS

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def test_embeddings_point_where_transformers_do():
    from transformers import AutoModel, AutoTokenizer
    from vllm import LLM

    llm = LLM(EMBEDDER, max_num_seqs=4)
    texts = [*PROMPTS, FILLER]
    oracle = AutoModel.from_pretrained(EMBEDDER)
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDER)
    for text, result in zip(texts, llm.embed(texts, use_tqdm=False), strict=True):
        expected = oracle(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert torch.cosine_similarity(torch.tensor(result.outputs.embedding), expected, 0) > 0.999
    llm.llm_engine.engine_core.shutdown()
