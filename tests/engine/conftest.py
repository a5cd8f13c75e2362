import pytest

from tests import stand_in


@pytest.fixture(scope="module")
def exact_sdk(tmp_path_factory):
    """In fp16, a tiny model's large keys would move a logprob by more than the tolerance."""
    sdk = stand_in.install(tmp_path_factory.mktemp("sdk"))
    sdk.configure(exact_state=True, log_runs=True)
    with sdk.activate():
        yield sdk


@pytest.fixture(scope="module", params=["sim", "reference", "card"])
def backend(request, exact_sdk):
    """The variables that choose each back end in turn."""
    return exact_sdk.environ | {"VLLM_QAIC_BACKEND": request.param}
