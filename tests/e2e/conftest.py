import os

import pytest

from tests.e2e.shared import start_engine


@pytest.fixture(scope="session", autouse=True)
def cache_root():
    """Jobs keep the user's own cache, and so share one compile with each other and later runs."""


@pytest.fixture(scope="module")
def llm():
    engine = start_engine(max_logprobs=-1)
    yield engine
    engine.llm_engine.engine_core.shutdown()


@pytest.fixture(scope="session")
def address():
    """Where this job's server listens, as arguments for tests.servers.serve."""
    host = os.environ.get("FASTTEST_HOST", "127.0.0.1")
    return dict(host=host, port=int(os.environ.get("FASTTEST_PORT", 0)))
