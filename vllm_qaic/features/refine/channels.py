"""Find the input channels whose rounding error `mxfp6_refine` corrects."""

import functools
import json
import logging
from pathlib import Path

import numpy as np
import torch

from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.features.refine.graph import Channels
from vllm_qaic.features.refine.rule import channel_counts
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.sources import source_digest
from vllm_qaic.store import JSON, Store

logger = logging.getLogger(f"vllm.{__name__}")

_FILE = "channels.json"
_ROWS = 8
_TOKENS = 128


def any_channels(model: ModelInfo) -> Channels:
    """As many channels as a program has, for a graph that is only measured."""
    return {name: range(count) for name, count in channel_counts(model).items()}


def outlier_channels(
    checkpoint: Checkpoint, model: ModelInfo, store: Store, label: str
) -> Channels:
    """Each module's channels with the largest mean square, from the cache or else measured now."""

    def write(folder: Path) -> None:
        logger.info("Finding the outlier channels of %s, for mxfp6_refine.", label)
        (folder / _FILE).write_text(json.dumps(_measure(checkpoint, model)), encoding="utf-8")

    key: dict[str, JSON] = {"checkpoint": checkpoint.identity(store), "code": source_digest()}
    entry = store.get_or_build("calibrations", key, write, label=label)
    return json.loads((entry.path / _FILE).read_bytes())


def _measure(checkpoint: Checkpoint, model: ModelInfo) -> Channels:
    from vllm_qaic.export.exporter import one_thread
    from vllm_qaic.features.refine.oracle import hooked, oracle

    counts = channel_counts(model)
    # A module that no text reaches keeps these, so that the program has the planned size.
    found = {name: list(range(count)) for name, count in counts.items()}

    def note(name: str, _: object, inputs: tuple[torch.Tensor, ...], __: object) -> None:
        squares = inputs[0].flatten(0, -2).square().sum(0).numpy()
        found[name] = sorted(np.argsort(-squares, kind="stable")[: counts[name]].tolist())

    hooks = {name: functools.partial(note, name) for name in counts}
    with (
        one_thread(),
        oracle(checkpoint, keeps_weights=False) as lm,
        hooked(lm, hooks, "Finding outlier channels"),
    ):
        lm(input_ids=_random_tokens(model), use_cache=False)
    return found


def _random_tokens(model: ModelInfo) -> torch.Tensor:
    """The outlier channels hardly depend on the text, so this needs no text and no tokenizer."""
    length = min(_TOKENS, model.position_limit or _TOKENS)
    # A tokenizer numbers its common tokens first, so low ids are drawn more often.
    shares = np.random.default_rng(0).random((_ROWS, length)) ** 3
    return torch.from_numpy((shares * model.size.vocab_size).astype(np.int64))
