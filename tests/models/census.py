"""Check each decoder type that both vLLM and transformers have, and record which pass.

    python -m tests.models.census            # the types with no result for today's rows and code
    python -m tests.models.census TYPE...    # these again, with a traceback for each failure

The result goes to vllm_qaic/models/census.json after each type, so a run can be resumed. The plugin
lists the types that pass there, and docs/models.md shows them all. Rows come from tests/families.py
and the modules that it names. `--result FILE` leaves the plugin's own file alone.
"""

import argparse
import contextlib
import functools
import gc
import hashlib
import json
import logging
import os
import re
import sys
import tempfile
import time
import traceback
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

from tests import stand_in
from tests.devices import backend_for, build_of, card, tiny_spec
from tests.families import (
    TINY,
    Family,
    config_class,
    decoder_families,
    load_oracle,
    make_checkpoint,
)
from tests.models.decoder_check import check_embeddings, check_logits, check_state_size
from tests.stand_in import compiler as stand_in_compiler
from vllm_qaic.backends.card import compiler
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph.passes.expert_lanes import ExpertLanes
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.grouped_attention import GroupedAttention
from vllm_qaic.graph.passes.kv_heads import KVCopies
from vllm_qaic.models.census import CENSUS_FILE, FORMAT
from vllm_qaic.models.measure import measure
from vllm_qaic.models.quiet import quiet_libraries
from vllm_qaic.sources import source_digest
from vllm_qaic.store import Store

_VISION = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
_QWEN_VISION = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64)
_LLAMA_VISION = _VISION | dict(image_size=28, intermediate_size=128, vision_output_dim=32)
_LLAMA_VISION |= dict(projector_input_dim=32, projector_output_dim=32)
# Multimodal types that count as decoders, each with its text type and a tiny encoder.
_WRAPPERS = {
    "llama4": ("llama4_text", _LLAMA_VISION),
    "qwen3_5": ("qwen3_5_text", _QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_VISION),
}
# What a type's default config lacks, and every published one has.
_FULL_SIZE = {
    "dbrx": dict(attn_config=dict(kv_n_heads=8, rope_theta=5e5)),
    "glm4_moe": dict(head_dim=128),
    "hunyuan_v1_dense": dict(head_dim=128),
    "hunyuan_v1_moe": dict(head_dim=128, num_experts=64, moe_topk=8),
    "kimi_linear": dict(
        linear_attn_config=dict(
            kda_layers=[n for n in range(1, 27) if n % 4],
            full_attn_layers=[*range(4, 27, 4), 27],
            num_heads=32,
            head_dim=128,
            short_conv_kernel_size=4,
        )
    ),
    "lfm2_moe": dict(layer_types=["conv", "conv", "full_attention", "conv"] * 8),
    "nemotron": dict(num_key_value_heads=8),
}


def decoder_types():
    """The types whose causal LM in transformers has a name in vLLM's registry."""
    from vllm.model_executor.models import registry

    known = registry._TEXT_GENERATION_MODELS | registry._TRANSFORMERS_SUPPORTED_MODELS
    return sorted(model_type for model_type, name in CLASSES.items() if name in known)


def all_types():
    """Those, and the types that have a row though vLLM loads them through transformers."""
    return sorted({*decoder_types(), *(row.model_type for row in decoder_families().values())})


def rows_of(model_type):
    """The rows that a type must pass. One that has none gets its defaults, made small."""
    families = decoder_families().values()
    rows = [row for row in families if model_type in (row.model_type, row.wrapper)]
    if rows or model_type not in _WRAPPERS:
        return rows or [Family(model_type, model_type)]
    text, vision = _WRAPPERS[model_type]
    outer = dict(vision_config=vision)
    return [rows_of(text)[0]._replace(wrapper=model_type, wrapper_config=outer)]


def fingerprint(model_type):
    """It changes with what a type's checkpoints are made from."""
    made_from = [(row.config, row.wrapper, row.wrapper_config) for row in rows_of(model_type)]
    return hashlib.sha256(json.dumps(made_from, sort_keys=True).encode()).hexdigest()[:8]


def exporter_digest():
    """It changes with the code that turns a checkpoint into a graph."""
    return source_digest("checkpoints", "export", "graph", "models")[:16]


def examine(model_type, sdk, verbose=False):
    """A type's entry in the result."""
    entry = {"rows": fingerprint(model_type), "exporter": exporter_digest()}
    entry["in_vllm"] = model_type in decoder_types()
    with tempfile.TemporaryDirectory() as scratch, quiet_libraries():
        steps = _steps(model_type, sdk, Path(scratch), entry)
        step = next(steps)
        try:
            for step in steps:  # noqa: B007
                pass
        except Exception as error:  # A model's own code can raise anything.
            if verbose:
                traceback.print_exc()
            return entry | {"failure": f"{step}: {_reason(error).replace(scratch, '')}"}
    wrappers = sorted({row.wrapper for row in rows_of(model_type)} - {""})
    entry["configs"] = [TINY | row.config for row in rows_of(model_type)]
    return entry | ({"wrappers": wrappers} if wrappers else {})


def _steps(model_type, sdk, scratch, entry):
    """Check a type, and yield the name of each step before it starts. This adds to `entry`."""
    from vllm.transformers_utils.config import get_config

    store = Store(scratch / "store")
    spec = tiny_spec()
    for index, row in enumerate(rows_of(model_type)):
        yield "In transformers"
        folder = make_checkpoint(scratch / str(index), row)
        oracle = load_oracle(folder)
        yield "In vLLM"
        # An engine gets this config, which may be of a class of vLLM's own.
        checkpoint = Checkpoint.find(folder, get_config(folder, trust_remote_code=False))
        for place, choice in (("On `sim`", "sim"), ("On the stand-in", card(sdk))):
            yield place
            backend = backend_for(choice, spec)
            program = build_of(checkpoint, spec, store).program(backend)
            with contextlib.closing(backend.load(program.folder, spec)) as device:
                check_logits(device, oracle)
                check_state_size(device, checkpoint.config, is_exact=choice != "sim")
        yield "In lanes"
        _check_lanes(checkpoint, oracle, store, sdk)
        yield "With prompt embeddings"
        if index == 0 and _takes_embeddings(checkpoint, oracle, store):
            entry["embeddings"] = True
    yield "In `plan`"
    _plan(model_type, scratch / "full-size")


def _check_lanes(checkpoint, oracle, store, sdk):
    """Experts in lanes, and under the flag if the planner may give the model that."""
    model = measure(checkpoint.config)
    if not model.fits_lanes:
        return
    flag = 1 if model.splits_by_head else None
    passes = [ExpertForms(4), ExpertLanes(2, 1, 16, 4)]
    if flag:
        passes += [GroupedAttention(2, False), KVCopies(2) if model.size.kv_heads % 2 else None]
    spec = tiny_spec(passes=passes)
    backend = backend_for(card(sdk, num_devices=2, mdts_mos=flag), spec)
    program = build_of(checkpoint, spec, store).program(backend)
    with contextlib.closing(backend.load(program.folder, spec)) as device:
        check_logits(device, oracle)


def _takes_embeddings(checkpoint, oracle, store):
    """False if the plugin refuses them. If it takes them, they must give transformers' results."""
    width = oracle.config.get_text_config().hidden_size
    # The last census must not decide this one.
    text_type = checkpoint.config.get_text_config().model_type
    with mock.patch("vllm_qaic.models.measure.TAKE_EMBEDDINGS", {text_type}):
        embeddings = measure(checkpoint.config).prompt_embeds
    if embeddings is None:
        return False
    spec = tiny_spec(passes=[embeddings])
    backend = backend_for("sim", spec)
    try:
        program = build_of(checkpoint, spec, store).program(backend)
    except UnsupportedError:
        return False
    with contextlib.closing(backend.load(program.folder, spec)) as device:
        check_embeddings(device, oracle, width)
    return True


def _plan(model_type, folder):
    """Run `vllm-qaic plan` on the full-size config, as for a listed type. It need not fit."""
    from vllm_qaic.cli import plan
    from vllm_qaic.frontend import trial

    config = config_class(model_type)(**_FULL_SIZE.get(model_type, {}))
    config.architectures = [CLASSES[model_type]]
    config.save_pretrained(folder)
    parser = argparse.ArgumentParser()
    plan.add_parser(parser.add_subparsers())
    args = parser.parse_args(["plan", str(folder), "--card", "ultra"])
    args.engine_flags = ["--max-model-len=1024", "--max-num-seqs=1", "--skip-tokenizer-init"]
    with mock.patch.object(trial, "is_listed", lambda *_: True):
        assert args.run(args).data["bytes_per_chip"]["weights"] > 0


def _reason(error):
    text = str(error).strip()
    if difference := re.search(r"Max absolute difference.*: (\S+)", text):
        return f"logprobs differ from transformers' by {float(difference[1]):.2g}."
    while error.__cause__ and not type(error).__module__.startswith("vllm_qaic"):
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def _in_one_process(scratch):
    """Yields a stand-in SDK. Neither its compiler nor vLLM starts a process, or imports again."""
    from torch.onnx._internal._lazy_import import onnxscript_apis as apis
    from vllm.model_executor.models import registry

    sdk = stand_in.install(scratch / "sdk")

    with (
        sdk.activate(),
        mock.patch.object(compiler, "run_compiler", stand_in_compiler.in_process(sdk.root)),
        mock.patch.object(registry, "_run_in_subprocess", lambda call: call()),
        mock.patch.object(apis, "get_torchlib_ops", functools.cache(apis.get_torchlib_ops)),
        mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(scratch), VLLM_CONFIG_ROOT=str(scratch)),
    ):
        yield sdk


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", metavar="TYPE", help="check these, even if recorded")
    parser.add_argument("--all", action="store_true", help="check every type again")
    parser.add_argument("--failed", action="store_true", help="check the failures again too")
    parser.add_argument("--result", type=Path, default=CENSUS_FILE, help="another file to write")
    args = parser.parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    logging.disable(logging.WARNING)
    # At Python's default, collecting takes a sixth of the time.
    gc.set_threshold(200_000)

    types = all_types()
    if unknown := sorted(set(args.types) - set(types)):
        parser.error(f"{unknown} not among {' '.join(types)}")
    header = {"format": FORMAT, "vllm": version("vllm"), "transformers": version("transformers")}
    saved = json.loads(args.result.read_text()) if args.result.exists() else {}
    entries = {name: entry for name, entry in saved.get("types", {}).items() if name in types}

    def is_due(name):
        entry = entries.get(name, {})
        is_stale = (entry.get("rows"), entry.get("exporter")) != (
            fingerprint(name),
            exporter_digest(),
        )
        return args.all or is_stale or (args.failed and "failure" in entry)

    chosen = args.types or list(filter(is_due, types))
    with tempfile.TemporaryDirectory() as scratch, _in_one_process(Path(scratch)) as sdk:
        for name in chosen:
            start = time.process_time()
            entries[name] = examine(name, sdk, verbose=bool(args.types))
            # A line for each type.
            lines = ",\n".join(f'"{n}": {json.dumps(entries[n])}' for n in sorted(entries))
            args.result.write_text(f'{json.dumps(header)[:-1]}, "types": {{\n{lines}\n}}}}\n')
            outcome = entries[name].get("failure", "passes")
            print(f"{name} ({time.process_time() - start:.0f} s): {outcome}", flush=True)
    counted = decoder_types()
    passed = sum("failure" not in entries[name] for name in entries.keys() & counted)
    print(f"{passed} of vLLM's {len(counted)} types pass.")
    return int(any("failure" in entries[name] for name in chosen))


if __name__ == "__main__":
    sys.exit(main())
