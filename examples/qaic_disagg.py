"""A prefill server, a decode server and vLLM's router in front. It needs `vllm-router`."""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = "--quantization=mxfp6 --kv-cache-dtype=mxint8 --max-model-len=512 --max-num-seqs=4"
PROMPTS = ["The capital of France is", "Monday, Tuesday, Wednesday,"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def server(*arguments: str, chip: str | None = None) -> Iterator[str]:
    port, chips = free_port(), {"QAIC_VISIBLE_DEVICES": chip} if chip else {}
    command = [sys.executable, "-m", *arguments, "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, env=os.environ | chips, stdout=sys.stderr) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), DIRECT.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            else:
                raise SystemExit(f"{arguments[0]} did not start.")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def engine(model: str, role: str, channel: int) -> list[str]:
    transfer = {"kv_connector": "QaicConnector", "kv_role": role, "kv_port": channel}
    keys = {"override_qaic_config": {"prefill_only": role == "kv_producer"}}
    settings = [
        f"--kv-transfer-config={json.dumps(transfer)}",
        f"--additional-config={json.dumps(keys)}",
    ]
    return [
        "vllm.entrypoints.cli.main",
        "serve",
        model,
        *ENGINE.split(),
        *settings,
        "--enable-prompt-tokens-details",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--chips", nargs=2, default=[None, None], help="for prefill and for decode")
    args, channel = parser.parse_args(), free_port()
    with (
        server(*engine(args.model, "kv_producer", channel), chip=args.chips[0]) as prefill,
        server(*engine(args.model, "kv_consumer", channel), chip=args.chips[1]) as decode,
        server(
            "vllm_router.launch_router",
            "--vllm-pd-disaggregation",
            *("--prefill", prefill, "--decode", decode, f"--prometheus-port={free_port()}"),
        ) as router,
    ):
        for prompt in PROMPTS:
            body = json.dumps(dict(model=args.model, prompt=prompt, max_tokens=8, temperature=0))
            headers = {"Content-Type": "application/json"}
            with DIRECT.open(
                urllib.request.Request(f"{router}/v1/completions", body.encode(), headers)
            ) as reply:
                print(f"{prompt}{json.load(reply)['choices'][0]['text']}")
        with DIRECT.open(f"{decode}/metrics") as reply:
            hits = [
                line for line in reply if line.startswith(b"vllm:external_prefix_cache_hits_total")
            ]
        print(
            f"The decoder took {float(hits[0].split()[-1]):.0f} tokens from the prefill server."
        )


if __name__ == "__main__":
    main()
