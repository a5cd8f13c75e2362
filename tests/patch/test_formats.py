import argparse
import pickle
import subprocess
import sys

import pytest
from vllm.config import CacheConfig
from vllm.model_executor.layers import quantization

from vllm_qaic.frontend.quantization import register_methods
from vllm_qaic.patch.patch_kv_cache_dtype import add_cli_choice

FRESH_PROCESS = """
import pickle, sys
import pytest
from vllm.config import CacheConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

with pytest.raises(ValueError, match="mxint8"):
    CacheConfig(cache_dtype="mxint8")
# A spawned engine unpickles its config before it loads plugins.
assert pickle.load(sys.stdin.buffer).cache_dtype == "mxint8"

before = set(sys.modules)
parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
assert not {"numba", "onnxruntime"} & (set(sys.modules) - before)
parsed = parser.parse_args(["--kv-cache-dtype", "mxint8"])
assert CacheConfig(cache_dtype=parsed.kv_cache_dtype).cache_dtype == "mxint8"
"""


def test_mxint8_is_refused_until_vllm_loads_the_plugin():
    config = pickle.dumps(CacheConfig(cache_dtype="mxint8"))
    run = subprocess.run([sys.executable, "-c", FRESH_PROCESS], input=config, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


def test_other_cache_types_are_still_checked():
    assert CacheConfig(cache_dtype="fp8").cache_dtype == "fp8"
    with pytest.raises(ValueError, match="mxint9"):
        CacheConfig(cache_dtype="mxint9")


def test_cli_choice_is_added_once():
    parser = argparse.ArgumentParser()
    flag = parser.add_argument("--kv-cache-dtype", choices=["auto"])
    add_cli_choice(parser)
    add_cli_choice(parser)
    assert flag.choices == ["auto", "mxint8"]


def test_mxfp6_is_registered_once():
    register_methods()
    register_methods()
    assert quantization.QUANTIZATION_METHODS.count("mxfp6") == 1
    config = quantization.get_quantization_config("mxfp6")()
    assert pickle.loads(pickle.dumps(config)).get_name() == "mxfp6"
