"""Describe a program from the vendor's tools, which has no program.json."""

import json
from pathlib import Path

import yaml

from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.card.layout import Layout, open_program
from vllm_qaic.backends.protocol import Backend
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.graph.signature import Indexing, kind_of
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.planner.settings import Precompiled

_SPECIALISATIONS = "specializations.json"
_CUSTOM_IO = "custom_io.yaml"


def describe_vendor_program(folder: Path, card: Backend) -> Precompiled:
    """Work out from its tensors what the program can do. This needs an SDK, and no chip."""
    assert isinstance(card, CardBackend)
    _, layout = open_program(card.sdk, folder)
    if layout.hides_state:
        size = {"vocab_size": layout.vocab_size, "state_per_slot": 0}
        spec = _spec_from_compiler_inputs(folder, layout)
        return Precompiled(folder, "card", spec, size, chips=None)
    if not layout.retained:
        return Precompiled(folder, "card", layout.spec(), {}, chips=None)
    for name in layout.retained:
        if kind_of(name).indexing is not Indexing.POSITION:
            raise UnsupportedError(
                f"The program in {folder} retains {name}, and nothing says that it is reset for "
                "a new request. Compile it with `vllm-qaic compile`."
            )
    size = {"vocab_size": layout.vocab_size, "layers": len(layout.caches) // 2}
    has_rings = len({cache.shape[2] for cache in layout.caches}) > 1
    return Precompiled(folder, "card", layout.spec(), size, chips=None, has_rings=has_rings)


def _spec_from_compiler_inputs(folder: Path, layout: Layout) -> ProgramSpec:
    """Read the spec of a program that hides its state from the files that it was compiled with.

    QEfficient leaves those in the folder above the program.
    """
    inputs = folder if (folder / _SPECIALISATIONS).is_file() else folder.parent
    try:
        entries = json.loads((inputs / _SPECIALISATIONS).read_bytes())["specializations"]
        symbols = [entry.get("symbols", entry) for entry in entries]
        ctx_len = min(int(entry[names.CTX_LEN]) for entry in symbols)
        grids = {(int(entry[names.BATCH_SIZE]), int(entry[names.SEQ_LEN])) for entry in symbols}
        if grids != {shape.grid for shape in layout.passed}:
            raise ValueError("it lists the shapes of another program")
        file = inputs / _CUSTOM_IO
        precisions = yaml.safe_load(file.read_bytes()) if file.is_file() else []
        mxint8_kv = any(entry["Precision"] == "mxint8" for entry in precisions)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise ConfigError(
            f"The program in {folder} hides its KV cache, so its context must be read from the "
            f"{_SPECIALISATIONS} that it was compiled with. Put that file beside it ({error!r})."
        ) from None
    return layout.decoder_spec(ctx_len, max(rows for rows, _ in grids), mxint8_kv)
