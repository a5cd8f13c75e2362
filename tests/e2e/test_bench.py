"""vLLM's own benchmarks run and do the work asked of them. Their speed is not judged."""

import json
import subprocess

from tests.e2e.shared import FLAGS, MODEL, SLOTS
from tests.servers import VLLM


def bench(kind, folder, *flags):
    report = folder / "report.json"
    command = [*VLLM, "bench", kind, f"--model={MODEL}", *FLAGS, f"--output-json={report}", *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    return done.stdout, json.loads(report.read_text())


def test_throughput(tmp_path):
    sizes = "--num-prompts=8", "--random-input-len=16", "--random-output-len=8"
    output, report = bench("throughput", tmp_path, "--dataset-name=random", *sizes)
    assert "Throughput:" in output
    assert "Total num output tokens:  64\n" in output
    assert report["num_requests"] == 8


def test_latency(tmp_path):
    sizes = f"--batch-size={SLOTS}", "--input-len=16", "--output-len=8"
    output, report = bench("latency", tmp_path, *sizes, "--num-iters-warmup=1", "--num-iters=2")
    assert "Avg latency:" in output
    assert len(report["latencies"]) == 2
