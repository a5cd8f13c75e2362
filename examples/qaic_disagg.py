"""A prefill server, a decode server and a router in front of them."""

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
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    """A port on loopback that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def server(*arguments: str, chip: str | None = None) -> Iterator[tuple[str, subprocess.Popen]]:
    """Run `python -m ARGUMENTS` as a server, and yield its URL and process once it is up."""
    port = free_port()
    chips = {"QAIC_VISIBLE_DEVICES": chip} if chip else {}
    command = [sys.executable, "-m", *arguments, "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, env=os.environ | chips, stdout=sys.stderr) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            while not is_healthy(url):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(arguments[:2])} did not start.")
                time.sleep(0.5)
            yield url, process
        finally:
            process.terminate()


def is_healthy(url: str) -> bool:
    """Whether the server answers /health."""
    with contextlib.suppress(OSError), DIRECT.open(f"{url}/health"):
        return True
    return False


def engine(model: str, role: str, channel: int) -> list[str]:
    """The arguments of one `vllm serve`. Engines with the same `channel` share their KV entries."""
    transfer = {"kv_connector": "QaicConnector", "kv_role": role, "kv_port": channel}
    keys = {"override_qaic_config": {"prefill_only": role == "kv_producer"}}
    return [
        *("vllm.entrypoints.cli.main", "serve", model, *ENGINE.split()),
        f"--kv-transfer-config={json.dumps(transfer)}",
        f"--additional-config={json.dumps(keys)}",
        "--enable-prompt-tokens-details",
    ]


def ask(url: str, prompt: str) -> None:
    """Print a completion, and how much of its prompt the prefill server computed."""
    body = json.dumps(dict(prompt=prompt, max_tokens=8, temperature=0)).encode()
    headers = {"Content-Type": "application/json"}
    with DIRECT.open(urllib.request.Request(f"{url}/v1/completions", body, headers)) as reply:
        answer = json.load(reply)
    taken = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    print(f"{prompt + answer['choices'][0]['text']!r} ({taken} tokens from the prefill server)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--chips", nargs=2, default=[None, None], help="for prefill and for decode")
    args = parser.parse_args()
    channel = free_port()
    produce = engine(args.model, "kv_producer", channel)
    consume = engine(args.model, "kv_consumer", channel)
    with (
        server(*produce, chip=args.chips[0]) as (prefill, producer),
        server(*consume, chip=args.chips[1]) as (decode, _),
        server("vllm_qaic.cli", "route", "--prefill", prefill, "--decode", decode) as (router, _),
    ):
        ask(router, "The capital of France is")
        producer.terminate()
        producer.wait()
        print("With the prefill server stopped:")
        ask(router, "Monday, Tuesday, Wednesday,")


if __name__ == "__main__":
    main()
