"""A command line from a GPU deployment gets one error, whose corrected line then works."""

import shlex
import sys

import pytest
from vllm import AsyncEngineArgs, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_qaic.backends import sim
from vllm_qaic.backends.memory import DeviceMemory
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.frontend.command_line import corrected_command


@pytest.fixture
def serve(monkeypatch):
    """serve(line) makes the config that `vllm serve` would."""

    def make_config(line):
        argv = shlex.split(line)
        monkeypatch.setattr(sys, "argv", argv)
        parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
        parser.add_argument("--port")
        flags = parser.parse_args(["--model", *argv[2:]])
        return AsyncEngineArgs.from_cli_args(flags).create_engine_config()

    return make_config


def test_every_problem_is_listed_and_the_corrected_line_works(tiny, serve, monkeypatch):
    monkeypatch.setattr(sim, "host_memory", lambda: DeviceMemory(5_000_000, 0))
    kept = "--skip-tokenizer-init --port 8001 --enforce-eager --kv-cache-dtype fp8_e4m3"
    kept += """ --hf-overrides '{"max_position_embeddings": 8192}'"""
    # The first three are plain from the flags, and the others only from the model.
    bad = """--cpu_offload_gb=4 --load-format tensorizer --speculative-config.method medusa
        -q fp8 --enable-expert-parallel --max-model-len 8192"""
    with pytest.raises(UnsupportedError, match="6 problems") as refusal:
        serve(f"vllm serve {tiny('llama')} {kept} {bad}")
    *problems, heading, line = str(refusal.value).splitlines()
    for name in ("cpu_offload_gb", "tensorizer", "medusa", "'fp8'", "experts", "does not fit"):
        assert sum(name in problem for problem in problems) == 1, name
    assert heading == "Corrected:"
    assert shlex.join(shlex.split(kept)) in line
    spec = serve(line).qaic_plan.spec
    assert spec.mxfp6 and spec.mxint8_kv and 0 < spec.ctx_len < 8192


def test_a_problem_with_no_known_fix_is_named_beside_the_others(tiny, serve):
    flags = """--cpu-offload-gb 4 --additional-config '{"device_grop": [0]}'"""
    with pytest.raises(ConfigError, match=r"(?s)2 problems.*device_group.*Corrected, but for 2:"):
        serve(f"vllm serve {tiny('llama')} {flags}")


def test_a_script_gets_the_corrected_call(tiny):
    given = EngineArgs(tiny("llama"), cpu_offload_gb=2, seed=7, skip_tokenizer_init=True)
    with pytest.raises(UnsupportedError) as refusal:
        given.create_engine_config()
    call = str(refusal.value).splitlines()[-1].strip()
    assert call.startswith(f"LLM({tiny('llama')!r}, ") and "seed=7" in call
    assert "cpu_offload_gb" not in call


@pytest.mark.parametrize(
    "secret", ["--api-key s3cret", "--api_key=s3cret", "--api-key a s3cret", "--hf-tok s3cret"]
)
def test_the_corrected_line_holds_no_secret(secret):
    argv = f"vllm serve m {secret} --cpu-offload-gb 4 --tokenizer https://me:s3cret@host/t".split()
    line = corrected_command(argv, {"cpu_offload_gb": None})
    assert "s3cret" not in line and "offload" not in line and "@host/t" in line
