"""A model that generates and one that embeds take turns on one chip."""

import json
import sys

from tests.e2e.shared import ENGINE, MODEL, PROMPTS
from tests.e2e.test_pooling import EMBEDDER
from tests.servers import serve


def test_each_serves_in_its_turn(address, tmp_path):
    models = {"chat": {"model": MODEL, **ENGINE}, "embed": {"model": EMBEDDER, "max_num_seqs": 4}}
    file = tmp_path / "models.json"
    file.write_text(json.dumps({"models": models}))
    command = [sys.executable, "-m", "vllm_qaic.cli"]
    with serve(file, command=command, **address) as server, server.client() as http:
        assert http.post("/v1/models/switch", json={"model": "embed"}).json()["switched"]
        [entry] = http.post("/v1/embeddings", json={"input": "A cat"}).json()["data"]
        assert len(entry["embedding"]) == 384
        assert http.post("/v1/models/switch", json={"model": "chat"}).json()["switched"]
        body = dict(prompt=PROMPTS[0], temperature=0)
        assert "Paris" in http.post("/v1/completions", json=body).json()["choices"][0]["text"]
