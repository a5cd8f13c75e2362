"""Each processor's form of the MXFP6 matmul beside the scalar one: for real, or else emulated."""

import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

from vllm_qaic.backends.sim import kernels
from vllm_qaic.backends.sim.mxfp6 import _pack
from vllm_qaic.graph.microscaling import round_mxfp6

HARNESS = Path(__file__).with_name("paths")
SOURCES = Path(kernels.__file__).parent
FLAGS = set(Path("/proc/cpuinfo").read_text().split())
AVX512 = "-mavx512bw -mavx512vl -mfma"
# Each path's lanes, the processor's flags that it needs, its compiler's, and its emulation's.
X86 = {
    "avx2": (8, {"avx2"}, "-march=haswell", ""),
    "avx-vnni": (8, {"avx_vnni"}, "-march=haswell -mavxvnni", "-DVNNI"),
    "avx-512": (16, {"avx512bw"}, AVX512, "-DWIDE"),
    "avx-512-vnni": (16, {"avx512_vnni"}, f"{AVX512} -mavx512vnni", "-DWIDE -DVNNI"),
}
DEPTH, WIDTH = 80, 41
IS_X86 = platform.machine() == "x86_64"


def build(file, command):
    more = ["-w", "-Wno-psabi", f"-I{SOURCES}", "-o", file, HARNESS / "main.c", "-lm"]
    subprocess.run([*command.split(), *more], check=True)
    return file


def cases():
    rng = np.random.default_rng(0)
    for rows, repeated in [(1, 0), (1, 64), *((rows, 0) for rows in range(2, 10)), (67, 32)]:
        weight = rng.standard_normal((WIDTH, repeated + DEPTH)).astype(np.float32)
        states = rng.standard_normal((rows, DEPTH)).astype(np.float32)
        # The largest products, where a 16-bit sum would overflow first.
        weight[0], weight[1], states[1:2], states[2:3] = 3.99, -3.99, 1, -1
        yield states, rng.permutation(DEPTH)[:repeated], weight


def products(command, lanes):
    for states, channels, weight in cases():
        sizes = np.array([*states.shape, WIDTH, len(channels), WIDTH, *channels])
        given = sizes.tobytes() + states.tobytes() + _pack(weight).tobytes()
        done = subprocess.run(command, input=given, capture_output=True, check=True)
        assert int(done.stderr) == lanes
        yield np.frombuffer(done.stdout, np.float32).reshape(-1, WIDTH)


@pytest.fixture(scope="module")
def scalar(tmp_path_factory):
    return list(products([build(tmp_path_factory.mktemp("scalar") / "main", "cc")], 8))


def assert_same(command, lanes, scalar):
    for actual, expected in zip(products(command, lanes), scalar, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-5)


def test_the_scalar_path_is_the_product_but_for_int8(scalar):
    for (states, channels, weight), actual in zip(cases(), scalar, strict=True):
        expected = np.hstack([states[:, channels], states]) @ round_mxfp6(weight).T
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.skipif(not IS_X86, reason="This is no x86 processor.")
@pytest.mark.parametrize("name", X86)
def test_x86_paths(name, scalar, tmp_path):
    lanes, needs, flags, emulation = X86[name]
    program = build(tmp_path / "real", f"cc -O3 {flags}")
    if not needs <= FLAGS:
        emulated = f"cc -mavx2 {emulation} -include {HARNESS / 'emulated.h'}"
        program = build(tmp_path / "emulated", emulated)
    assert_same([program], lanes, scalar)


def test_neon(scalar, tmp_path):
    compiler = "aarch64-linux-gnu-gcc -march=armv8.2-a+dotprod"
    program = build(tmp_path / "main", f"{compiler} -O3 -static")
    assert_same(["qemu-aarch64", program], 4, scalar)
    # The other kernels have no form of their own for Arm, but they must build there.
    subprocess.run([*compiler.split(), "-fsyntax-only", *SOURCES.glob("*.c")], check=True)
