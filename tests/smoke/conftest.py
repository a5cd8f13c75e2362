"""What every supported vLLM must pass. To add a case, use `llm`, or `engine(model, ...)`."""

import pytest

from tests.engines import engine
from tests.families import load_oracle


@pytest.fixture(scope="session")
def model(tiny):
    return tiny("llama")


@pytest.fixture(scope="session")
def oracle(model):
    return load_oracle(model)


@pytest.fixture(scope="module")
def llm(model, byte_tokenizer):
    """Its blocks hold two full requests, so more than that are preempted."""
    arguments = dict(skip_tokenizer_init=False, num_gpu_blocks_override=9, disable_log_stats=False)
    with engine(model, tokenizer=byte_tokenizer, **arguments) as llm:
        yield llm
