import functools
import os

import pytest

# Set before vLLM is imported, and inherited by every process that a test starts.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share an engine or a server stay in one of pytest's processes."""
    for item in items:
        group = "server" if item.path.parent.name == "server" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def cache_root(tmp_path_factory, pytestconfig):
    root = tmp_path_factory.mktemp("cache")
    # vLLM starts a process to inspect each architecture, unless it has its notes from before.
    (root / "modelinfos").symlink_to(pytestconfig.cache.mkdir("modelinfos"))
    os.environ["VLLM_CACHE_ROOT"] = str(root)
    return root


@pytest.fixture(scope="session")
def store(cache_root):
    from vllm_qaic.store import Store

    return Store(cache_root / "qaic")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) is a checkpoint's folder. Tests share it, and so share its export."""
    from tests.families import make_checkpoint

    return functools.cache(lambda family: make_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def sdk(tmp_path):
    """A stand-in SDK with four idle chips, whose modules this process imports."""
    from tests import stand_in

    sdk = stand_in.install(tmp_path / "sdk")
    with sdk.activate():
        yield sdk
