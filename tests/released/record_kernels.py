"""Record simulator programs that use the kernels which those of `record.py` leave out.

In a checkout of that release: PYTHONPATH=. python path/to/record_kernels.py NEW_FOLDER
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from tests.families import make_checkpoint
from tests.models.quantisers import GROUP, awq, by_projection
from vllm_qaic.cli import main

SIZES = dict(vocab_size=64, hidden_size=32, num_hidden_layers=1)
EXPERTS = SIZES | dict(num_local_experts=2, num_experts_per_tok=1)
FLAGS = "--max-model-len 64 --max-num-seqs 4 --long-prefill-token-threshold 16"


def make_models():
    """Each program's checkpoint and its further flags."""
    scheme = dict(quant_method="awq", group_size=GROUP, bits=4, modules_to_not_convert=["gate"])
    four_bit = by_projection(awq, "mixtral", EXPERTS, **scheme)(Path("four-bit"))[0]
    small = dict(dtype=torch.float16, intermediate_size=40)
    sliding = make_checkpoint("sliding", "mixtral", sliding_window=8, **EXPERTS, **small)
    paged = json.dumps({"override_qaic_config": {"paged_kv": True}})
    return {
        "rings": (sliding, []),
        "mxfp6": (sliding, ["--quantization=mxfp6", "--kv-cache-dtype=mxint8"]),
        "four-bit": (four_bit, []),
        "pages": (
            make_checkpoint("paged", "phi", **SIZES, **small),
            ["--additional-config", paged],
        ),
    }


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["VLLM_CACHE_ROOT"] = f"{scratch}/cache"
        for name, (model, flags) in make_models().items():
            out = destination / name
            shutil.copytree(model, out / "model", ignore=shutil.ignore_patterns("generation_*"))
            assert (
                main(
                    [
                        "compile",
                        os.path.relpath(model),
                        *FLAGS.split(),
                        *flags,
                        "-o",
                        str(out / "sim"),
                    ]
                )
                == 0
            )
