"""The weights that the host applies, for a program that is served with no checkpoint."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from vllm_qaic.checkpoints.dense import Dense
from vllm_qaic.errors import ConfigError

_FILE = "host.msgpack"


class HostWeights(NamedTuple):
    """Its format's version is that of the folder's serve.json."""

    # The layers after a pooling program.
    head: tuple[Dense, ...]
    # The target's token for each of a draft head's logits, if those differ.
    target_ids: list[int] | None

    def write(self, folder: Path) -> None:
        """Write them into a program's folder."""
        (folder / _FILE).write_bytes(msgspec.msgpack.encode(self))


def read_host_weights(folder: Path | None) -> HostWeights | None:
    """None if there is no precompiled program, or if its folder holds only programs."""
    if not (folder and (file := folder / _FILE).is_file()):
        return None
    try:
        return msgspec.msgpack.decode(file.read_bytes(), type=HostWeights)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file} is damaged ({error}). Copy it again.") from None
