"""The card: qaic-compile builds the program, and qaicrt runs it. Never yet run on hardware."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from vllm_qaic.backends.card.chips import Chip, idle_chips, list_chips, named_chips
from vllm_qaic.backends.card.compiler import Target, compile_program
from vllm_qaic.backends.card.device import CardDevice
from vllm_qaic.backends.card.encoder import CardEncoder
from vllm_qaic.backends.card.loading import load_probed
from vllm_qaic.backends.card.sdk import Sdk
from vllm_qaic.backends.card.session import Session
from vllm_qaic.backends.memory import DeviceMemory, host_memory
from vllm_qaic.backends.protocol import Backend, Device, Encoder
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Purpose
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.errors import ChipsTakenError, CompileError, ConfigError, DeviceError
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec, Spec
from vllm_qaic.store import JSON

if TYPE_CHECKING:
    import onnx_ir as ir

logger = logging.getLogger(f"vllm.{__name__}")

_WAY_OUT = (
    'To build only what cards have run before, set "preset": "baseline" in override_qaic_config, '
    "or VLLM_QAIC_PRESET=baseline."
)
_REPORT = 'This was the preset "baseline". `vllm-qaic doctor --self-test` says more.'


class CardBackend:
    """The back end for Cloud AI 100 cards. It chooses the chips, and drives the SDK."""

    name = "card"
    arithmetic = "fp16"
    replica = 0

    def __init__(self, config: QaicConfig) -> None:
        self._config = config
        self.sdk = Sdk.find(config.device.sdk_dir)
        self.chips = config.chips.count
        self._host: CardBackend | None = None
        self._check_compiler()
        if config.program.compile_only or config.program.purpose is not Purpose.SERVE:
            self._listed = [] if config.program.target_card else self._list_if_any()
            self._chosen = self._to_build_for()
        else:
            self._listed = chips = list_chips(self.sdk)
            self._chosen = self._choose(chips)
            # These raise now if the other replicas would find no chips.
            if config.chips.device_group:
                named_chips(chips, config.chips.device_group, self.chips)
            elif len([chip for chip in chips if chip.idle]) < self.chips * config.chips.replicas:
                idle_chips(chips, self.chips * config.chips.replicas)
        self.target = self._target()

    @property
    def summary(self) -> str:
        """The SDK, chips and cores, for the start-up report."""
        ids = ", ".join(str(chip.id) for chip in self._chosen) or "none"
        return f"SDK {self.sdk.release}, QID {ids}, {self.target.cores} cores a chip"

    def identity(self) -> dict[str, JSON]:
        """The SDK, target and compiler options that key its programs in the cache."""
        options = dict(vars(self._config.compiler))
        del options["num_cores"]
        for name, value in options.items():
            if isinstance(value, Path):
                options[name] = hashlib.sha256(value.read_bytes()).hexdigest()
        target = dataclasses.asdict(self.target)
        return {
            "sdk": [self.sdk.release, str(self.sdk.root)],
            **target,
            **options,
        }

    def info(self) -> DeviceInfo:
        """The chosen chips. On a host with none, those of the product that is compiled for."""
        usual = "ai200" if self._hardware() == "ai200" else "pro"
        product = PRODUCTS[self._config.program.target_card or usual]
        return dataclasses.replace(
            product.device(host_memory().total),
            cores=min((chip.cores for chip in self._chosen), default=product.cores),
            chip_memory=min((chip.memory for chip in self._chosen), default=product.memory),
            chip_ids=tuple(chip.id for chip in self._chosen),
            host_chips=tuple((chip.id, chip.memory) for chip in self._listed if chip.ready),
            can_transfer=self.sdk.is_modern,
            unpacks_banks=self.sdk.version >= (1, 22, 8),
            sdk=self.sdk.release,
            hardware=self._hardware(),
        ).within(self._config.chips.max_cores)

    def memory(self) -> DeviceMemory:
        """The memory of the chosen chips. A program is divided evenly, so the smallest counts."""
        now = {chip.id: chip for chip in list_chips(self.sdk)}
        chips = [now.get(chip.id, chip) for chip in self._chosen]
        total = min(c.memory for c in chips)
        free = min(c.free_memory for c in chips)
        return DeviceMemory(total * self.chips, free * self.chips)

    def share(self, cores: int, host: Backend | None) -> None:
        """Compile for so many cores. With no device_group, take the chips that `host` takes."""
        assert host is None or isinstance(host, CardBackend)
        self.target = dataclasses.replace(self.target, cores=cores)
        self._host = None if self._config.chips.device_group else host

    def compile(self, model: "ir.Model", spec: Spec, folder: Path) -> None:
        """Run the SDK's compiler, which leaves the program in `folder`."""
        config = self._config
        if not (self._chosen or config.program.target_card):
            logger.warning(
                "No chip is ready here, so the program is for %s chips of %d cores.",
                self.target.hardware,
                self.target.cores,
            )
        seconds = config.device.compile_timeout_s
        with self._naming_a_way_out():
            compile_program(model, spec, folder, self.sdk, self.target, config.compiler, seconds)

    def load(self, folder: Path, spec: ProgramSpec, transfers: bool = True) -> Device:
        """Load a decoder's program, and probe that it retains and copies its state."""
        with self._naming_a_way_out():
            return load_probed(lambda: self.load_unprobed(folder, spec), transfers)

    def load_unprobed(self, folder: Path, spec: ProgramSpec) -> CardDevice:
        """Load a decoder's program with no probe."""
        return CardDevice(self._activate(folder), spec)

    def load_encoder(self, folder: Path, spec: EncoderSpec) -> Encoder:
        """Load a program with no state."""
        with self._naming_a_way_out():
            return CardEncoder(self._activate(folder), spec)

    @contextlib.contextmanager
    def _naming_a_way_out(self) -> Iterator[None]:
        try:
            yield
        except ChipsTakenError:
            raise
        except (CompileError, DeviceError) as error:
            advice = _REPORT if self._config.passes.is_baseline else _WAY_OUT
            error.args = (f"{error}\n{advice}",)
            raise

    def _activate(self, folder: Path) -> Session:
        if self._config.chips.replicas == 1:
            return self._activate_on_free_chips(folder)
        # One at a time, so that each replica finds the chips of the others taken.
        with FileLock(Path(tempfile.gettempdir()) / f"vllm-qaic-chips-{os.getuid()}.lock"):
            return self._activate_on_free_chips(folder)

    def _activate_on_free_chips(self, folder: Path) -> Session:
        # Chosen again: a compile takes minutes, and others may have started meanwhile.
        chips = list_chips(self.sdk)
        refusal = None
        while True:
            try:
                self._chosen = self._choose(chips)
            except DeviceError as error:
                raise refusal or error from None
            try:
                ids = [chip.id for chip in self._chosen]
                return Session(self.sdk, folder, ids, self._config)
            except ChipsTakenError as error:
                if self._config.chips.device_group or self._host:
                    raise
                chips = [chip for chip in chips if chip not in self._chosen]
                refusal = error

    def _choose(self, chips: list[Chip]) -> list[Chip]:
        group = self._config.chips.device_group
        if group and len(group) > self.chips:
            group = group[self.replica * self.chips :][: self.chips]
        if self._host:
            group = tuple(chip.id for chip in self._host._chosen[: self.chips])
        return named_chips(chips, group, self.chips) if group else idle_chips(chips, self.chips)

    def _list_if_any(self) -> list[Chip]:
        try:
            return list_chips(self.sdk)
        except DeviceError:
            return []

    def _to_build_for(self) -> list[Chip]:
        """The chips to compile for, which may be busy, or none on a host with no card."""
        ready = [chip for chip in self._listed if chip.ready]
        named = [chip for chip in ready if chip.id in (self._config.chips.device_group or ())]
        return (named or ready)[: self.chips]

    def _target(self) -> Target:
        options = self._config.compiler
        available = self.info().cores
        options.check(self.chips, available)
        cores = options.num_cores or min(available, PRODUCTS["pro"].cores)
        return Target(self.chips, cores, self._hardware())

    def _hardware(self) -> str:
        named = "ai200" if self._config.program.target_card == "ai200" else "ai100"
        found = self._chosen[0].hardware if self._chosen else named
        hardware = dict(self._config.compiler.extra_args).get("aic-hw-version") or found
        return "ai100" if hardware == "2.0" else hardware

    def _check_compiler(self) -> None:
        compiler = Path(self.sdk.compiler[0])
        if not (self._config.program.qpc_path or compiler.is_file()):
            raise ConfigError(
                f"{compiler} is missing. Install the Apps SDK, or give a program in qpc_path."
            )
