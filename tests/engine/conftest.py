import pytest


@pytest.fixture(scope="module", params=["sim", "reference", "card"])
def backend(request, exact_sdk):
    """The variables that choose each back end in turn."""
    return exact_sdk.environ | {"VLLM_QAIC_BACKEND": request.param}
