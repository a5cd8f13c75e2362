"""What runs in a model's own process. The fork server imports this once, and vLLM with it."""

import os
import signal
import threading
from collections.abc import Mapping, Sequence
from multiprocessing import parent_process
from multiprocessing.connection import Connection

import msgspec
from vllm.entrypoints.cli import serve as vllm_serve

from vllm_qaic.errors import ConfigError, explain
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.frontend.refusals import refuse_unsupported
from vllm_qaic.tools.proxy.arguments import engine_of, engine_to_place, parse_server
from vllm_qaic.tools.residents.placing import place


def check(
    models: Mapping[str, Sequence[str]],
    keys: Sequence[str],
    resident: Sequence[str],
    report: Connection,
) -> None:
    """Check each model's arguments without loading it. Sends their shares, or the first error."""
    engines = {}
    whose = ""
    try:
        for alias, arguments in models.items():
            whose = f"{alias}: "
            args = parse_server(arguments)
            if not set(filter(None, args.api_key or ())) <= set(keys):
                # By --config or an abbreviation, so that the proxy would stay open.
                raise ConfigError("Give the key to `vllm-qaic serve`, as --api-key.")
            refuse_unsupported(engine_of(args))
            engines[alias] = engine_to_place(arguments)
            settings_of(engines[alias])
        whose = ""
        report.send_bytes(msgspec.json.encode(place(engines, resident) if resident else {}))
    except Exception as error:  # vLLM refuses bad input with errors of any type.
        _send(whose + explain(error), report)
        raise SystemExit(1) from None


def serve(arguments: Sequence[str], environ: Mapping[str, str], report: Connection) -> None:
    """Run `vllm serve` in a process group of its own, and send any error to `report`."""
    os.setpgid(0, 0)
    os.environ.update(environ)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        vllm_serve.ServeSubcommand.cmd(parse_server(arguments))
    except Exception as error:
        _send(explain(error), report)
        raise


def _send(problem: str, report: Connection) -> None:
    report.send_bytes(problem[:4000].encode(errors="replace"))


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
