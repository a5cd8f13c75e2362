"""Find the input channels whose rounding error `mxfp6_refine` corrects."""

import functools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig

from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.graph.microscaling import BLOCK
from vllm_qaic.models.architectures import text_config
from vllm_qaic.models.size import rounded_linears
from vllm_qaic.sources import source_digest
from vllm_qaic.store import JSON, Store

logger = logging.getLogger(f"vllm.{__name__}")

# By the name of a linear module: the indices of its channels, in rising order.
Channels = Mapping[str, Sequence[int]]

_FILE = "channels.json"
_ROWS = 8
_TOKENS = 128
# A down projection's inputs are less uneven, and a block of it is a smaller share of its bytes.
_BLOCKS_OF_WIDE_INPUT = 3


def channel_counts(config: PreTrainedConfig) -> dict[str, int]:
    """How many channels of each linear module are corrected, in whole blocks."""
    wide = 2 * text_config(config).hidden_size
    return {
        name: BLOCK * min(depth // BLOCK, _BLOCKS_OF_WIDE_INPUT if depth >= wide else 1)
        for name, (depth, _) in rounded_linears(config).items()
        if depth >= BLOCK
    }


def added_weights(config: PreTrainedConfig) -> int:
    """How many more matmul weights a refined program has."""
    widths = rounded_linears(config)
    return sum(count * widths[name][1] for name, count in channel_counts(config).items())


def any_channels(config: PreTrainedConfig) -> Channels:
    """As many channels, for a graph that is only measured."""
    return {name: range(count) for name, count in channel_counts(config).items()}


def loudest_channels(checkpoint: Checkpoint, store: Store, label: str) -> Channels:
    """Each module's channels with the largest mean square, from the cache or else measured now."""

    def write(folder: Path) -> None:
        logger.info("Finding the loudest channels of %s, for mxfp6_refine.", label)
        (folder / _FILE).write_text(json.dumps(_measure(checkpoint)), encoding="utf-8")

    key: dict[str, JSON] = {"checkpoint": checkpoint.identity(store), "code": source_digest()}
    entry = store.get_or_build("calibrations", key, write, label=label)
    return json.loads((entry.path / _FILE).read_bytes())


def _measure(checkpoint: Checkpoint) -> Channels:
    from vllm_qaic.export.exporter import one_thread
    from vllm_qaic.features.refine.oracle import hooked, oracle

    counts = channel_counts(checkpoint.config)
    # A module that no text reaches keeps these, so that the program has the planned size.
    found = {name: list(range(count)) for name, count in counts.items()}

    def note(name: str, _: object, inputs: tuple[torch.Tensor, ...], __: object) -> None:
        squares = inputs[0].flatten(0, -2).square().sum(0).numpy()
        found[name] = sorted(np.argsort(-squares, kind="stable")[: counts[name]].tolist())

    hooks = {name: functools.partial(note, name) for name in counts}
    with (
        one_thread(),
        oracle(checkpoint, keeps_weights=False) as lm,
        hooked(lm, hooks, "Finding loud channels"),
    ):
        lm(input_ids=_random_tokens(lm.config), use_cache=False)
    return found


def _random_tokens(config: PreTrainedConfig) -> torch.Tensor:
    """The loud channels hardly depend on the text, so this needs neither text nor a tokenizer."""
    text = text_config(config)
    length = min(_TOKENS, getattr(text, "max_position_embeddings", None) or _TOKENS)
    # A tokenizer numbers its common tokens first, so low ids are drawn more often.
    shares = np.random.default_rng(0).random((_ROWS, length)) ** 3
    return torch.from_numpy((shares * text.vocab_size).astype(np.int64))
