"""A command line from a GPU deployment gets one error, whose correction then works."""

import shlex

import pytest
from vllm import AsyncEngineArgs, EngineArgs
from vllm.config import KVTransferConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_qaic.backends import sim
from vllm_qaic.backends.memory import DeviceMemory
from vllm_qaic.errors import ConfigError, UnsupportedError


@pytest.fixture
def serve():
    """serve(line) makes the config that `vllm serve` would."""

    def make_config(line):
        argv = shlex.split(line)
        parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
        parser.add_argument("--port")
        flags = parser.parse_args(["--model", *argv[2:]])
        return AsyncEngineArgs.from_cli_args(flags).create_engine_config()

    return make_config


def test_every_problem_is_listed_and_the_correction_works(tiny, serve, monkeypatch):
    monkeypatch.setattr(sim, "host_memory", lambda: DeviceMemory(5_000_000, 0))
    kept = "--skip-tokenizer-init --port 8001 --enforce-eager --kv-cache-dtype fp8_e4m3"
    kept += """ --hf-overrides '{"max_position_embeddings": 8192}'"""
    # The first three are plain from the flags, and the others only from the model.
    bad = """--cpu_offload_gb=4 --load-format tensorizer --speculative-config.method medusa
        -q fp8 --enable-expert-parallel --max-model-len 8192"""
    with pytest.raises(UnsupportedError, match="6 problems") as refusal:
        serve(f"vllm serve {tiny('llama')} {kept} {bad}")
    *problems, heading, removed, given = str(refusal.value).splitlines()
    for name in ("cpu_offload_gb", "tensorizer", "medusa", "'fp8'", "experts", "does not fit"):
        assert sum(name in problem for problem in problems) == 1, name
    assert heading == "Corrected:"
    assert set(removed.removeprefix("  Remove: ").split()) == {
        "--cpu-offload-gb",
        "--load-format",
        "--speculative-config",
        "--enable-expert-parallel",
    }
    flags = given.removeprefix("  Set: ")
    assert set(flags.split()[::2]) == {"--quantization", "--max-model-len"}
    spec = serve(f"vllm serve {tiny('llama')} {kept} {flags}").qaic_plan.spec
    assert spec.formats.mxfp6 and spec.formats.mxint8_kv and 0 < spec.ctx_len < 8192


def test_a_problem_with_no_known_fix_is_named_beside_the_others(tiny, serve):
    flags = """--cpu-offload-gb 4 --additional-config '{"device_grop": [0]}'"""
    with pytest.raises(ConfigError, match=r"(?s)2 problems.*device_group.*Corrected, but for 2:"):
        serve(f"vllm serve {tiny('llama')} {flags}")


def test_a_script_gets_the_keywords_that_change_and_no_other(tiny):
    store = dict(store="unix:///s.sock?password=s3cret")
    transfer = KVTransferConfig(
        kv_connector="QaicConnector", kv_role="kv_both", kv_connector_extra_config=store
    )
    kept = dict(seed=7, skip_tokenizer_init=True, kv_transfer_config=transfer, hf_token="s3cret")
    with pytest.raises(UnsupportedError) as refusal:
        EngineArgs(
            tiny("llama"), cpu_offload_gb=2, quantization="fp8", **kept
        ).create_engine_config()
    lines = str(refusal.value).splitlines()
    assert lines[-3:] == ["Corrected:", "  Remove: cpu_offload_gb", "  Set: quantization='mxfp6'"]
    assert "s3cret" not in str(refusal.value)
