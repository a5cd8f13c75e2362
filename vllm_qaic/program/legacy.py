"""Read the files that the vendor's tools gave the compiler, for a program that hides its state."""

import json
from pathlib import Path

import yaml

from vllm_qaic.backends.card.layout import Layout
from vllm_qaic.backends.protocol import AdapterSpec, ProgramSpec
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph import names

_SPECIALISATIONS, _CUSTOM_IO = "specializations.json", "custom_io.yaml"


def spec_from_inputs(folder: Path, layout: Layout) -> ProgramSpec:
    """QEfficient leaves these files in the folder above the program's."""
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
    slots = max(rows for rows, _ in grids)
    adapters = AdapterSpec() if names.LORA_IDS in layout.bindings else None
    return ProgramSpec(ctx_len, slots, tuple(layout.passed), False, mxint8_kv, adapters=adapters)
