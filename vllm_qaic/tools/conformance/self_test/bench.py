"""What the probes share: tiny random models, on the back end and in transformers."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.paged import with_slots
from vllm_qaic.backends.protocol import Backend, Device
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Formats
from vllm_qaic.errors import QaicError
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.planner.rules.weights import passes_for_weights
from vllm_qaic.planner.shapes import decoder_spec
from vllm_qaic.program.build import Build
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.store import Store
from vllm_qaic.tools.conformance.self_test.models import VOCAB, open_saved, random_model

CHUNK = 16
CONTEXT = 64
SLOTS = 4
PLAIN_SPEC = ProgramSpec(CONTEXT, SLOTS, (Shape(1, CHUNK), Shape(SLOTS, 1)))
# The logits have a spread of about 1.
_FLOAT32_TOLERANCE = 2e-3
_FP16_TOLERANCE = 5e-2


class Skipped(Exception):
    """Raised by a probe that does not apply to this host or back end."""


class Mismatch(QaicError):
    """Raised by a probe when the device gives a wrong answer."""


class Program(NamedTuple):
    """The program that a probe needs: its spec, its model's family, and its chips."""

    spec: ProgramSpec = PLAIN_SPEC
    family: str = "llama"
    # 0: the chips and stages of the user's settings.
    chips: int = 0
    stages: int = 1


PLAIN = Program()


def plain_with(
    *passes: Pass,
    shapes: Sequence[Shape] = PLAIN_SPEC.shapes,
    ctx_len: int = CONTEXT,
    slots: int = SLOTS,
    **formats: bool,
) -> Program:
    """The default program, with these passes, sizes or number formats."""
    return Program(decoder_spec(ctx_len, slots, shapes, Formats(**formats)).with_passes(*passes))


class Bench:
    """Builds and loads the probes' programs, and gives transformers' logits for their models."""

    def __init__(self, folder: Path, config: QaicConfig) -> None:
        self.config = config
        self.backend = select_backend(config)
        in_fp16 = "fp16" in self.backend.arithmetic
        self.tolerance = _FP16_TOLERANCE if in_fp16 else _FLOAT32_TOLERANCE
        self._folder = folder
        self._store = Store(folder / "cache")
        self._models: dict[str, PreTrainedModel] = {}
        self._loaded: tuple[Program, Device] | None = None
        self._broken: set[Program] = set()
        self._random = np.random.default_rng(0)

    def backend_for(self, program: Program) -> Backend:
        """A back end with the program's number formats, chips and stages."""
        config = self.config.updated(formats=program.spec.formats)
        if program.chips:
            group = config.chips.device_group and config.chips.device_group[: program.chips]
            config = config.updated(
                num_devices=program.chips, device_group=group, stages=program.stages
            )
        return select_backend(config)

    def build(self, program: Program = PLAIN) -> Path:
        """Compile the program, and return its folder.

        This first unloads the last one, as each program takes all the chips' cores.
        """
        self.close()
        if program in self._broken:
            raise Skipped("its program has already failed to compile or to load")
        self._model(program.family)
        checkpoint, model = open_saved(self._folder / program.family)
        spec = program.spec.with_passes(*passes_for_weights(model, program.spec.formats))
        self._broken.add(program)
        build = Build(checkpoint, model, spec, self._store, "the self-test")
        built = build.program(self.backend_for(program))
        self._broken.remove(program)
        return built.folder

    def device(self, program: Program = PLAIN) -> Device:
        """Build and load the program, unless it is the one that is loaded already."""
        if self._loaded is None or self._loaded[0] != program:
            folder = self.build(program)
            backend = self.backend_for(program)
            # An engine's own check of the state would fail the load, and hide which rule broke.
            load = backend.load_unprobed if isinstance(backend, CardBackend) else backend.load
            self._broken.add(program)
            self._loaded = program, with_slots(load(folder, program.spec))
            self._broken.remove(program)
        return self._loaded[1]

    def close(self) -> None:
        """Unload the loaded program, which frees the chips."""
        if self._loaded is not None:
            self._loaded[1].close()
            self._loaded = None

    def text(self, length: int) -> list[int]:
        """Random token ids.

        They differ at every call, so no probe passes on state that another left.
        """
        return self._random.integers(0, VOCAB, length).tolist()

    @torch.no_grad()
    def expected(
        self,
        tokens: list[int],
        family: str = "llama",
        change: Callable[[str, np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """The logits from transformers after each token, [tokens, vocabulary].

        `change` maps each linear layer's name and weight to the weight to use instead.
        """
        model = self._model(family)
        if change:
            model = copy.deepcopy(model)
            for name, module in model.named_modules():
                if isinstance(module, torch.nn.Linear):
                    weight = change(name, module.weight.detach().numpy())
                    module.weight.copy_(torch.from_numpy(weight))
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    def _model(self, family: str) -> PreTrainedModel:
        if family not in self._models:
            self._models[family] = random_model(family)
            # In 16 bits, as real checkpoints are, since the export then gives another graph.
            copy.deepcopy(self._models[family]).half().save_pretrained(self._folder / family)
        return self._models[family]


def feed(device: Device, pieces: Sequence[tuple[int, int, list[int]]]) -> np.ndarray:
    """Run (slot, start, tokens) pieces as one step, and give the logits after each."""
    runs, owners = pack_rows([Row(*piece, True) for piece in pieces], device.spec)
    return np.concatenate(device.run(runs))[np.argsort(owners)]


def decode(device: Device, slot: int, tokens: list[int], prompt: int) -> np.ndarray:
    """Prefill, then decode the other tokens: the logits from the prompt's last token on."""
    pieces = [(slot, 0, tokens[:prompt])]
    pieces += [(slot, at, [tokens[at]]) for at in range(prompt, len(tokens))]
    return np.concatenate([feed(device, [piece]) for piece in pieces])


def whole_context(bench: Bench, program: Program) -> tuple[np.ndarray, np.ndarray]:
    """The device's logits and transformers', after a padded prefill and each later token."""
    tokens = bench.text(CONTEXT)
    prompt = 2 * CHUNK + 5
    actual = decode(bench.device(program), 2, tokens, prompt)
    return actual, bench.expected(tokens, program.family)[prompt - 1 :]


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str:
    """Describe the largest difference between two arrays of logits.

    Raises Mismatch if too large.
    """
    error = float(np.abs(actual - expected).max())
    finding = f"logits differ by up to {error:.2g}, and {tolerance:g} is allowed"
    if not error <= tolerance:  # Also true of NaN.
        raise Mismatch(finding)
    return finding
