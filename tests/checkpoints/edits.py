"""Change a saved model, as its users and their disks do."""

import json
import os
from pathlib import Path

from safetensors.torch import load_file, save_file
from vllm import EngineArgs


def set_config(folder, name="config.json", **changes):
    file = Path(folder, name)
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, edit, name="model.safetensors"):
    tensors = {k: v.clone() for k, v in load_file(Path(folder, name)).items()}
    edit(tensors)
    save_file(tensors, Path(folder, name))


def flip_a_bit(file):
    """In place, with the size and the mtime kept."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(-2, os.SEEK_END)
        (byte,) = opened.read(1)
        opened.seek(-2, os.SEEK_END)
        opened.write(bytes([byte ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def configure(model, **arguments):
    """All that an engine checks before it exports."""
    return EngineArgs(
        str(model), **dict(skip_tokenizer_init=True) | arguments
    ).create_engine_config()
