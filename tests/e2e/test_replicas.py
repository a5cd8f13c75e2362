"""Two replicas behind one server."""

import pytest

from tests.e2e.shared import FACTS, FLAGS, MODEL
from tests.servers import serve

pytestmark = pytest.mark.devices(2)


def test_each_replica_answers(address):
    flags = [*FLAGS, "--data-parallel-size=2", "--api-server-count=1"]
    with serve(MODEL, flags, **address) as server, server.client() as http:
        for rank in "01":
            body = dict(prompt=list(FACTS), temperature=0, max_tokens=12)
            reply = http.post("/v1/completions", json=body, headers={"X-data-parallel-rank": rank})
            for choice, word in zip(reply.json()["choices"], FACTS.values(), strict=True):
                assert word in choice["text"]
