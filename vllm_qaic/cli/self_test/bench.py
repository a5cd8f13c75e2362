"""A tiny random Llama, on the back end and in transformers."""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.protocol import Device, ProgramSpec, Shape
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import QaicError
from vllm_qaic.export.checkpoint import Checkpoint
from vllm_qaic.graph.microscaling import round_mxfp6
from vllm_qaic.program.build import build_program
from vllm_qaic.store import Store
from vllm_qaic.worker.batching import Row, plan_runs

CHUNK, CONTEXT, SLOTS, VOCAB = 16, 64, 4, 512
PLAIN = ProgramSpec(CONTEXT, SLOTS, (Shape(1, CHUNK), Shape(SLOTS, 1)))
# The logits have a spread of about 1.
_FLOAT32_TOLERANCE, _FP16_TOLERANCE = 2e-3, 5e-2


class Skipped(Exception):
    """The probe does not apply here."""


class Mismatch(QaicError):
    """The device gave a wrong answer."""


class Bench:
    def __init__(self, folder: Path, config: QaicConfig) -> None:
        self.config, self.backend = config, select_backend(config)
        in_fp16 = "fp16" in self.backend.arithmetic
        self.tolerance = _FP16_TOLERANCE if in_fp16 else _FLOAT32_TOLERANCE
        self._model = _random_llama()
        self._model.save_pretrained(folder / "model")
        saved = AutoConfig.from_pretrained(folder / "model")
        self._checkpoint = Checkpoint.find(str(folder / "model"), saved)
        self._store = Store(folder / "cache")
        self._device: Device | None = None
        self._random = np.random.default_rng(0)

    def build(self, spec: ProgramSpec = PLAIN) -> Path:
        backend = select_backend(self._config_for(spec))
        return build_program(self._checkpoint, spec, backend, self._store, "the self-test").folder

    def device(self, spec: ProgramSpec = PLAIN) -> Device:
        """One program is loaded at a time, since each takes a whole chip."""
        if self._device is None or self._device.spec != spec:
            self.close()
            self._device = select_backend(self._config_for(spec)).load(self.build(spec), spec)
        return self._device

    def close(self) -> None:
        if self._device is not None:
            self._device.close()
            self._device = None

    def text(self, length: int) -> list[int]:
        """Other tokens at every call, so that no probe can pass on what an earlier one left."""
        return self._random.integers(0, VOCAB, length).tolist()

    @torch.no_grad()
    def expected(self, tokens: list[int], mxfp6: bool = False) -> np.ndarray:
        """The logits of transformers after each token."""
        model = copy.deepcopy(self._model) if mxfp6 else self._model
        for module in model.modules():
            if mxfp6 and isinstance(module, torch.nn.Linear):
                module.weight.copy_(torch.from_numpy(round_mxfp6(module.weight.detach().numpy())))
        return model(torch.tensor([tokens])).logits[0].numpy()

    def _config_for(self, spec: ProgramSpec) -> QaicConfig:
        return dataclasses.replace(self.config, mxfp6=spec.mxfp6, mxint8_kv=spec.mxint8_kv)


def feed(device: Device, pieces: Sequence[tuple[int, int, list[int]]]) -> np.ndarray:
    """Run (slot, start, tokens) pieces as one step, and give the logits after each."""
    runs, owners = plan_runs([Row(*piece, True) for piece in pieces], device.spec)
    return np.concatenate(device.run(runs))[np.argsort(owners)]


def decode(device: Device, slot: int, tokens: list[int], prompt: int) -> np.ndarray:
    """Prefill, then decode the other tokens: the logits from the prompt's last token on."""
    pieces = [(slot, 0, tokens[:prompt])]
    pieces += [(slot, at, [tokens[at]]) for at in range(prompt, len(tokens))]
    return np.concatenate([feed(device, [piece]) for piece in pieces])


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> str:
    error = float(np.abs(actual - expected).max())
    finding = f"logits differ by up to {error:.2g}, and {tolerance:g} is allowed"
    if not error <= tolerance:  # Also true of NaN.
        raise Mismatch(finding)
    return finding


def _random_llama() -> torch.nn.Module:
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=64,
        max_position_embeddings=CONTEXT,
    )
    model, generator = LlamaForCausalLM(config).eval(), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        # Large enough that any mistake moves the logits, and exact in fp16.
        values = torch.randn(weight.shape, generator=generator) * 0.1 + ("norm" in name)
        weight.data = values.half().float()
    return model
