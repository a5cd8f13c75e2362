"""The installed SDK, and what differs between its releases."""

import importlib
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from xml.etree import ElementTree

from vllm_qaic.config.visible_devices import all_chips_visible
from vllm_qaic.errors import ConfigError, DeviceError

OLDEST = (1, 21)


@dataclass(frozen=True)
class Sdk:
    """An installed Cloud AI SDK: its folder and its version."""

    root: Path
    version: tuple[int, ...]

    @classmethod
    def find(cls, root: Path) -> "Sdk":
        """Read the version of the SDK in `root`. Raises a ConfigError if it is missing or old.

        A host that only serves may lack the Apps SDK, which has the compiler.
        """
        files = [root / "versions" / name for name in ("apps.xml", "platform.xml")]
        file = next(filter(Path.is_file, files), None)
        if file is None:
            raise ConfigError(
                f"There is no Cloud AI SDK in {root}: {files[0]} is missing. Set VLLM_QAIC_SDK_DIR "
                "to the SDK's folder, or VLLM_QAIC_BACKEND=sim to run with no card."
            )
        try:
            text = ElementTree.parse(file).findtext(".//base_version", "")
        except (OSError, ElementTree.ParseError) as error:
            raise ConfigError(f"Cannot read the SDK's version from {file}: {error}") from None
        number = re.search(r"\d+(\.\d+)+", text)
        if number is None:
            raise ConfigError(f"{file} gives no base_version. Install the SDK again.")
        sdk = cls(root, tuple(map(int, number[0].split("."))))
        if sdk.version < OLDEST:
            raise ConfigError(f"The SDK in {root} is {sdk.release}. Install 1.21 or newer.")
        return sdk

    @property
    def release(self) -> str:
        """The version as text, such as "1.22.0"."""
        return ".".join(map(str, self.version))

    @property
    def is_modern(self) -> bool:
        """Whether this is 1.22 or newer, with named specialisations, no copies, and slices."""
        return self.version >= (1, 22)

    @property
    def compiler(self) -> list[str]:
        """The start of the compiler's command."""
        new = self.root / "exec" / "qaic-compile"
        old = self.root / "exec" / "qaic-exec"
        # base_version may leave out the third number, so the files decide.
        return [str(old), "-compile-only"] if old.is_file() and not new.is_file() else [str(new)]

    @property
    def util(self) -> Path:
        """The path of qaic-util."""
        return self.root / "tools" / "qaic-util"

    def runtime(self) -> ModuleType:
        """Import the runtime's Python module, qaicrt."""
        return self._import("qaicrt", self.root / "dev" / "lib" / platform.machine())

    def messages(self) -> ModuleType:
        """Import the protobuf messages in which a program describes its tensors."""
        return self._import("QAicApi_pb2", self.root / "dev" / "python")

    def _import(self, name: str, folder: Path) -> ModuleType:
        # At the end of the path, so that an installed module comes first.
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        try:
            with all_chips_visible():
                return importlib.import_module(name)
        except Exception as error:  # A protobuf module of the wrong age raises TypeError.
            raise DeviceError(
                f"Cannot import the SDK's {name} from {folder} on Python "
                f"{platform.python_version()}: {error}. Install the Platform SDK, and use a Python "
                "and a protobuf release that it supports."
            ) from error
