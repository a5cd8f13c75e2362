"""Try an architecture that is not listed: a tiny model of it must agree with transformers."""

import itertools
import logging
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from transformers import PreTrainedConfig

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.feeds import one_row_run
from vllm_qaic.backends.protocol import Backend
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Formats
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.errors import CacheError, UnsupportedError
from vllm_qaic.features.pooling.batches import Text, group
from vllm_qaic.graph.passes.pooling import Pool
from vllm_qaic.graph.passes.traced_inputs import TracedInputs
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec, Spec
from vllm_qaic.models import census
from vllm_qaic.models.architectures import WHISPER, is_listed, native_config
from vllm_qaic.models.measure import measure
from vllm_qaic.models.quiet import quiet_libraries
from vllm_qaic.models.tiny_model import (
    POSITIONS,
    VOCABULARY,
    as_published,
    random_model,
    tiny_configs,
)
from vllm_qaic.planner.rules.weights import passes_for_weights
from vllm_qaic.program.build import Build, exporter_identity
from vllm_qaic.store import Store

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(f"vllm.{__name__}")

_TOLERANCE = 2e-3
_CHUNK = 16
# Where each run ends: a whole chunk, a padded one, then single tokens. The tiny model has
# lowered each length in its config to less than the first.
_STOPS = (_CHUNK, 27, 28, 29, 30)
_TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, _STOPS[-1])


def require_agreement(
    config: PreTrainedConfig, task: str, device: DeviceInfo, store: Store
) -> None:
    """Raise an UnsupportedError unless the architecture passes a trial, or needs none.

    The trial exports a tiny random model, runs it on the CPU and compares it with transformers. A
    pass is remembered in `store`. A listed one needs none on the census's release of transformers.
    """
    why = "is not listed"
    if is_listed(config, task):
        # The trial takes text alone, so it cannot try an encoder of images or speech.
        if version("transformers") == census.TRANSFORMERS or config.model_type == WHISPER:
            return
        why = f"is listed for transformers {census.TRANSFORMERS} only"
    # The reference runs the graph that a card would get.
    name: Literal["sim", "reference"] = "reference" if device.pads else "sim"

    def attempt(_: Path) -> None:
        from vllm_qaic.export.exporter import one_thread

        logger.info("%s %s, so a tiny model of it is tried first.", config.model_type, why)
        on_cpu = select_backend(QaicConfig().updated(backend=name, max_cpu_threads=1))
        try:
            with one_thread(), torch.no_grad(), quiet_libraries():
                smalls = tiny_configs(config, task)
                difference = np.max([_difference(config, small, task, on_cpu) for small in smalls])
            problem = f"its results differ from transformers' by {difference:.2g}"
        except CacheError:
            raise
        except Exception as error:  # A model's own code can raise anything.
            difference = np.inf
            problem = _first_cause(error)
        if not difference <= _TOLERANCE:
            raise UnsupportedError(
                f"The architecture {config.model_type!r} {why}, and a trial with a tiny "
                f"model of it failed: {problem}"
            )

    described = native_config(config).to_json_string(use_diff=False)
    key = {"config": described, "task": task, "backend": name, **exporter_identity()}
    store.get_or_build("trials", key, attempt, label=config.model_type)


def _first_cause(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, UnsupportedError):
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _difference(
    config: PreTrainedConfig, small: PreTrainedConfig, task: str, backend: Backend
) -> float:
    model = random_model(small, task)
    expected = as_published(model, config, task)(input_ids=torch.from_numpy(_TOKENS)[None])
    with tempfile.TemporaryDirectory() as scratch:
        actual = _exported_result(model, task, backend, Path(scratch))
    if task == "generate":
        return _relative_error(actual, expected.logits[0, np.array(_STOPS) - 1])
    return _relative_error(
        actual, expected.last_hidden_state[:, -1] if task == "embed" else expected.logits
    )


def _exported_result(
    model: "PreTrainedModel", task: str, backend: Backend, scratch: Path
) -> np.ndarray:
    """The logits at each stop, or else the last token's vector or the text's scores."""
    model.save_pretrained(scratch / "model")
    checkpoint = Checkpoint.find(str(scratch / "model"), model.config)
    info = measure(model.config, task)
    passes = passes_for_weights(info, Formats())

    def build(spec: Spec) -> Path:
        return (
            Build(checkpoint, info, spec, Store(scratch), "the tiny model").program(backend).folder
        )

    if task == "generate":
        spec = ProgramSpec(POSITIONS, 2, (Shape(1, _CHUNK), Shape(1, 1)))
        spec = spec.with_passes(TracedInputs(info.token_inputs), *passes)
        device = backend.load(build(spec), spec)
        # One at a time: the simulator would join them into one pass.
        pieces = itertools.pairwise((0, *_STOPS))
        runs = (one_row_run(spec, 1, at, _TOKENS[at:stop].tolist()) for at, stop in pieces)
        return np.concatenate([device.run([run])[0] for run in runs])

    encoder = EncoderSpec(task, (Shape(1, POSITIONS),)).with_passes(Pool("LAST"), *passes)
    _, batch = next(group([Text(_TOKENS.tolist())], encoder))
    return backend.load_encoder(build(encoder), encoder).run([batch])[0]


def _relative_error(actual: np.ndarray, expected: torch.Tensor) -> float:
    """The largest difference over the largest expected value, as some models scale logits down."""
    return float(np.abs(actual - expected.numpy()).max() / expected.abs().max())
