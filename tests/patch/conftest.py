import contextlib

import pytest

import vllm_qaic.patch
from vllm_qaic.patch.base import STOCK_ATTRIBUTE


@pytest.fixture
def stock():
    """`with stock(module):` runs vLLM's own code in place of the patch on that module."""

    @contextlib.contextmanager
    def unpatched(module):
        assert module.__name__ in {patch.module for patch in vllm_qaic.patch.PATCHES}
        with pytest.MonkeyPatch.context() as monkeypatch:
            for path, original in getattr(module, STOCK_ATTRIBUTE).items():
                monkeypatch.setattr(f"{module.__name__}.{path}", original)
            yield

    return unpatched
