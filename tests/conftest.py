"""Settings, tiers and fixtures that all tests share."""

import contextlib
import functools
import gc
import logging
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import hypothesis
import pytest
from filelock import FileLock

from tests.tiers import quick_modules

# Set before vLLM is imported, and inherited by every process that a test starts.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(LMCACHE_TRACK_USAGE="false", RAY_USAGE_STATS_ENABLED="0")
# Torch's idle threads would spin on the core that the other pytest process needs.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
# A library that vLLM's model modules import would start two processes to build GPU kernels.
os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"
STARTUP = Path(__file__).with_name("startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))

# The quick examples are always the same. `--hypothesis-seed` fixes those of the long profile.
hypothesis.settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), max_examples=500, derandomize=False
)
hypothesis.settings.load_profile("quick")

# These go first, so that no process is left alone with a long test at the end.
LONGEST = ("test_examples", "server", "scale", "fleet", "engine", "models")
SERVED = (
    *(f"{family}ForCausalLM" for family in ("Llama", "Mixtral", "Qwen3")),
    *(f"{family}ForConditionalGeneration" for family in ("Llava", "Whisper")),
    "BertForSequenceClassification",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only tests/tiers.py's list; no engines")


def pytest_configure(config):
    """Set this process up as sitecustomize.py does those that tests start."""
    if config.getoption("quick"):
        os.environ["QUICK_TESTS"] = "1"
    with mock.patch.object(sys, "path", [str(STARTUP), *sys.path]):
        runpy.run_path(str(STARTUP / "sitecustomize.py"))


def pytest_ignore_collect(collection_path, config):
    """pytest does not ask about a module that the command line names."""
    if config.getoption("quick") and collection_path.match("test_*.py"):
        return collection_path not in quick_modules()
    return None


def _rank(item):
    """The index in LONGEST of the test's module or folder. All others come after those."""
    names = item.path.stem, item.path.parent.name
    return min((LONGEST.index(name) for name in names if name in LONGEST), default=len(LONGEST))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share an engine or a server stay in one of pytest's processes."""
    items.sort(key=_rank)
    for item in items:
        group = "server" if item.path.parent.name == "server" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
        if _rank(item) < len(LONGEST) and not config.getoption("quick"):
            item.fixturenames.insert(0, "inspected")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all of pytest's processes, so that no model is exported twice."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def cache_root(shared_folder, tmp_path_factory, pytestconfig):
    """An empty VLLM_CACHE_ROOT, so that no test reads or fills the user's cache."""
    root = shared_folder / "vllm-cache"
    root.mkdir(exist_ok=True)
    # vLLM starts a process to inspect each architecture, unless it has its notes from before.
    with contextlib.suppress(FileExistsError):
        (root / "modelinfos").symlink_to(pytestconfig.cache.mkdir("modelinfos"))
    os.environ["VLLM_CACHE_ROOT"] = str(root)
    # A calibration of the user's own would change the estimates.
    os.environ["VLLM_CONFIG_ROOT"] = str(tmp_path_factory.mktemp("config"))
    return root


@pytest.fixture(scope="session", autouse=True)
def quick_inspection():
    """Inspect architectures in this process. vLLM's own process for that takes ten seconds."""
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()):
        yield


@pytest.fixture(scope="session")
def inspected(cache_root, quick_inspection):
    """Leaves vLLM's notes on the architectures that servers load, which saves each a process."""
    from vllm import ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for name in SERVED:
        ModelRegistry.models[name].inspect_model_cls()


@pytest.fixture(scope="session", autouse=True)
def quick_exports():
    """Parse torch's library of ONNX operators once, and not again for each export."""
    from torch.onnx._internal._lazy_import import onnxscript_apis as apis

    with mock.patch.object(apis, "get_torchlib_ops", functools.cache(apis.get_torchlib_ops)):
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Keep the garbage collector to the objects that this module's tests make.

    vLLM unfreezes the heap and collects all of it as each engine starts and stops. With the
    libraries that this process has imported, that takes a fifth of the tests' time.
    """
    gc.collect()
    gc.freeze()
    with mock.patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None):
        yield


@pytest.fixture(scope="session")
def store(cache_root):
    """Other processes build here too. A test that lists a store's files makes one of its own."""
    from vllm_qaic.store import Store

    return Store(cache_root / "qaic")


@pytest.fixture(scope="session")
def tiny(shared_folder):
    """tiny(family) is a checkpoint's folder. Tests share it, and so share its export."""
    from tests.families import make_checkpoint

    def make(family, task="generate"):
        folder = shared_folder / f"tiny-{family}-{task}"
        with FileLock(f"{folder}.lock"):
            return str(folder) if folder.exists() else make_checkpoint(folder, family, task=task)

    return make


@pytest.fixture
def sdk(tmp_path):
    """A stand-in SDK with four idle chips, whose modules this process imports."""
    from tests import stand_in

    sdk = stand_in.install(tmp_path / "sdk", "1.22.8")
    with sdk.activate():
        yield sdk


@pytest.fixture(scope="module")
def exact_sdk(tmp_path_factory):
    """In fp16, a tiny model's large keys would move a logprob by more than the tolerance."""
    from tests import stand_in

    sdk = stand_in.install(tmp_path_factory.mktemp("sdk"), "1.22.8")
    sdk.configure(exact_state=True, log_runs=True)
    with sdk.activate():
        yield sdk


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    """The folder of a tokenizer with a token for each byte, so that nothing is downloaded."""
    from tests.tokenizer import byte_tokenizer_in

    return byte_tokenizer_in(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def logged(tmp_path_factory):
    """logged() is the plugin's log so far, from this process and the engines that it forks."""
    file = tmp_path_factory.mktemp("log") / "messages"
    file.touch()
    stock = logging.Logger.callHandlers

    # Not a handler, which later releases remove as an engine's process starts.
    def record(logger, entry):
        if entry.name.startswith("vllm.vllm_qaic"):
            with file.open("a") as opened:
                opened.write(f"{logging.Formatter().format(entry)}\0")
        stock(logger, entry)

    with mock.patch.object(logging.Logger, "callHandlers", record):
        yield lambda: file.read_text().split("\0")[:-1]


@pytest.fixture
def quick_compiler(sdk, monkeypatch):
    """Runs the stand-in's compiler in this process, which saves its imports."""
    from tests.stand_in.compiler import in_process
    from vllm_qaic.backends.card import compiler

    monkeypatch.setattr(compiler, "run_compiler", in_process(sdk.root))
