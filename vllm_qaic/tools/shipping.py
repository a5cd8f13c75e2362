"""Build an engine's programs, and write the folder that `vllm serve` takes as its model."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_qaic.config.parse import with_override
from vllm_qaic.errors import CompileError, ConfigError, QaicCompilationComplete

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs


@contextlib.contextmanager
def appearing_whole(output: Path) -> Iterator[Path]:
    """Yields a path to make a folder at, which becomes `output` if the block ends well."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"{output} is not an empty folder. Give -o a new or an empty one.")
    # Made before the work, so that a folder which cannot be written to is found at once.
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as beside:
        yield (staging := Path(beside) / "program")
        staging.rename(output)


def ship(given: "EngineArgs", card: str | None, folder: Path) -> None:
    """Make `folder`. With no `card`, the programs are for this host."""
    from vllm_qaic.frontend.problems import copy_of
    from vllm_qaic.frontend.shipped import record_of
    from vllm_qaic.program.shipped.copying import copy_model, copy_programs

    keys = with_override(given.additional_config, "compile_only", True)
    keys = with_override(keys, "target_card", card) if card else keys
    try:
        copy_of(given, {"additional_config": keys}).create_engine_config()
    except QaicCompilationComplete as done:
        config: Any = done.config
        copy_programs(done.folder, done.others, folder)
        copy_model(config, folder)
        record_of(given, config).write(folder)
    else:
        raise CompileError("vLLM built no program. See `vllm-qaic doctor`.")
