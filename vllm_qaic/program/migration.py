"""Bring a program.json of an earlier version up to date.

Version 1 had a decoder's shapes, formats, sampler, adapters and inputs. Version 2 added a field
for each further pass, and the hashes. Version 3 added the model's config. Version 4 lists passes.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from vllm_qaic.config.schema import Formats
from vllm_qaic.features.refine.graph import Refine
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.passes.blocked_attention import BlockedAttention
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.hidden_states import HiddenStates
from vllm_qaic.graph.passes.kv_heads import KVCopies
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.pooling import Pool
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.graph.passes.traced_inputs import TracedInputs
from vllm_qaic.graph.shape import Shape
from vllm_qaic.planner.shapes import decoder_spec

# Version 1 measured the other sizes in ways that gave other numbers for the same model.
_SIZES_OF_VERSION_1 = ("layers", "hidden_size", "heads", "vocab_size")
# Each of these held a pass's fields in order, or null.
_LISTS: dict[str, type[Pass]] = {
    "sampler": DeviceSampler,
    "adapters": Adapters,
    "experts": ExpertForms,
    "rings": Rings,
    "attention_blocks": BlockedAttention,
    "hidden": HiddenStates,
}


def migrate(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields as the current version has them."""
    if fields["format_version"] == 1:
        fields = fields | {"size": {name: fields["size"][name] for name in _SIZES_OF_VERSION_1}}
    if fields["format_version"] <= 3:
        fields = fields | {"spec": _listing_passes(fields["spec"])}
    return fields


def _listing_passes(old: dict[str, Any]) -> dict[str, Any]:
    shapes = [
        {"num_logits" if key == "keep" else key: size for key, size in shape.items()}
        for shape in old["shapes"]
    ]
    new = {
        "shapes": shapes,
        "formats": {name: old.get(name, False) for name in ("mxfp6", "mxint8_kv")},
        "passes": msgspec.to_builtins([own.to_json() for own in _passes(old, shapes)]),
    }
    if "task" in old:
        return new | {"kind": "EncoderSpec", "task": old["task"]}
    return new | {
        "kind": "ChunkedSpec" if "vocab_size" in old else "ProgramSpec",
        "ctx_len": old["ctx_len"],
        "slots": old["slots"],
        "input_vocab": old.get("vocab_size", old.get("input_vocab", 0)),
    }


def _passes(old: dict[str, Any], shapes: list[dict[str, Any]]) -> Iterator[Pass]:
    """The passes that the old fields recorded. Those that change no input were not recorded."""
    if "task" in old:
        yield from [Pool(old["pooling"])] if old.get("pooling") else ()
        return
    yield from decoder_spec(1, 1, [Shape(**shape) for shape in shapes], Formats()).passes
    yield from (kind(*old[name]) for name, kind in _LISTS.items() if old.get(name))
    # Whichever pass added these inputs, a run fills them alike.
    if old.get("token_inputs"):
        yield TracedInputs(old["token_inputs"])
    if old.get("pages"):
        blocks, block_size = old["pages"]
        yield Pages(blocks, block_size, old["ctx_len"])
    if old.get("kv_copies", 1) > 1:
        yield KVCopies(old["kv_copies"])
    if old.get("subfunctions"):
        yield Subfunctions()
    if old.get("refined"):
        yield Refine()
