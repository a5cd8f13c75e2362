"""Write the compiler's input files, and run it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import yaml

from vllm_qaic.backends.card.graph_file import graph_file
from vllm_qaic.backends.card.processes import run_compiler
from vllm_qaic.backends.card.sdk import Sdk
from vllm_qaic.config import CompilerOptions
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import states_of
from vllm_qaic.graph.finalise import finalise
from vllm_qaic.graph.folding import fold_layers
from vllm_qaic.graph.fp16_graph import narrow_to_fp16
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.graph.precision import float32_outputs
from vllm_qaic.graph.signature import retained_output
from vllm_qaic.graph.spec import ProgramSpec, Spec
from vllm_qaic.graph.stages import check_stages, cut_into_stages

_MAX_PEER_TO_PEER = 16


@dataclass(frozen=True)
class Target:
    """What a program is compiled for: how many chips, the cores of each, and their version."""

    chips: int
    cores: int
    hardware: str


def compile_program(
    model: ir.Model,
    spec: Spec,
    folder: Path,
    sdk: Sdk,
    target: Target,
    options: CompilerOptions,
    seconds: float,
) -> None:
    """Compile a graph into `folder`, and leave the compiler's settings and log beside it."""
    folds = bool(spec.find(Subfunctions))
    finalise(model, spec.specialisations(), folds)
    float32 = narrow_to_fp16(model, float32_outputs(model, options))
    if folds:
        # The last change to the graph, so that every other pass sees a flat one.
        float32 = fold_layers(model, float32)
    float32_list = _write_float32_list(float32, options, folder)
    partition = None
    if options.mdp_load_partition_config:
        partition = _copy_partition(model, options.mdp_load_partition_config, folder)
    elif target.chips > 1:
        partition = _write_partition(model, target, options.stages, folder)
    has_state = isinstance(spec, ProgramSpec)
    work = folder / "work"
    work.mkdir()
    custom_io = _write_custom_io(model, spec, folder) if isinstance(spec, ProgramSpec) else None
    flags: dict[str, object] = {
        **{flag: value or True for flag, value in options.extra_args},
        "aic-hw": True,
        "aic-hw-version": target.hardware,
        "aic-num-cores": target.cores,
        "convert-to-fp16": True,
        "mxfp6-matmul": spec.formats.mxfp6,
        "retained-state": has_state,
        # Every program of the vendor's whose state is sliced has this.
        "split-retained-state-io": has_state and options.split_retained_state_io is not False,
        "network-specialization-config": _write_specialisations(spec, sdk, folder),
        "custom-IO-list-file": custom_io,
        "mdp-load-partition-config": partition,
        "aic-enable-depth-first": options.depth_first,
        "sub-functions": folds,
        "mos": options.mos,
        "mdts-mos": options.mdts_mos,
        "node-precision-info": float32_list,
        # The compiler makes this folder itself.
        "aic-binary-dir": work / "qpc",
    }
    given = [f"-{k}" if value is True else f"-{k}={value}" for k, value in flags.items() if value]
    with graph_file(model, work) as graph:
        command = [*sdk.compiler, *given, f"-m={graph}"]
        binary = work / "qpc" / names.PROGRAM_BINARY
        run_compiler(command, sdk, folder / "compiler.log", binary, seconds)
    for file in (work / "qpc").iterdir():
        file.rename(folder / file.name)
    shutil.rmtree(work)


def _write_float32_list(outputs: list[str], options: CompilerOptions, folder: Path) -> Path | None:
    given = options.node_precision_info
    if not (outputs or given):
        return None
    # Any other key in the user's file is for the compiler to judge.
    lists = (yaml.safe_load(given.read_bytes()) if given else {}) | {names.FLOAT32_NODES: outputs}
    return _write(folder / "node_precision.yaml", yaml.safe_dump(lists))


def _copy_partition(model: ir.Model, file: Path, folder: Path) -> Path:
    """Check a user's partition file, and copy it as plain JSON whatever its encoding."""
    try:
        partition = json.loads(file.read_bytes())
        check_stages(model, [part.get("nodeList", []) for part in partition["partitions"]])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"mdp_load_partition_config: {file} must be JSON with a list of partitions ({error!r})."
        ) from None
    return _write(folder / "partition.json", json.dumps(partition))


def _write_specialisations(spec: Spec, sdk: Sdk, folder: Path) -> Path:
    entries: list[dict[str, object]] = [
        {symbol: str(size) for symbol, size in symbols.items()}
        for symbols in spec.specialisations()
    ]
    if sdk.is_modern:
        kinds = ["Encode"] * len(entries)
        if isinstance(spec, ProgramSpec):
            kinds = ["Prefill" if s.seq_len == spec.chunk > 1 else "Decode" for s in spec.shapes]
        labels = [
            f"{kind}_{kinds[:at].count(kind)}" if kinds.count(kind) > 1 else kind
            for at, kind in enumerate(kinds)
        ]
        entries = [{"name": n, "symbols": e} for n, e in zip(labels, entries, strict=True)]
    return _write(folder / "specializations.json", json.dumps({"specializations": entries}))


def _write_custom_io(model: ir.Model, spec: ProgramSpec, folder: Path) -> Path:
    states = states_of(model.graph)
    entries: list[dict[str, str]] = []
    for name in (str(value.name) for value in model.graph.inputs if value.name in states):
        is_mxint8 = spec.formats.mxint8_kv and states[name].is_kv
        precision = "mxint8" if is_mxint8 else "float16"
        entries += ({"IOName": n, "Precision": precision} for n in (name, retained_output(name)))
    return _write(folder / "custom_io.yaml", yaml.safe_dump(entries))


def _write_partition(model: ir.Model, target: Target, stages: int, folder: Path) -> Path:
    ids = list(range(target.chips))
    size = target.chips // stages
    devices = [{"deviceId": number, "numCores": target.cores} for number in ids]
    parts: list[dict[str, object]] = [
        {"name": f"Partition{n}", "devices": devices[n * size :][:size]} for n in range(stages)
    ]
    if stages > 1:
        for part, nodes in zip(parts, cut_into_stages(model, stages), strict=True):
            part["nodeList"] = nodes
    partition: dict[str, object] = {"partitions": parts}
    if target.chips <= _MAX_PEER_TO_PEER:
        partition["connections"] = [{"devices": ids, "type": "p2p"}]
    return _write(folder / "partition.json", json.dumps(partition))


def _write(file: Path, text: str) -> Path:
    file.write_text(text, encoding="utf-8")
    return file
