"""The compiler's flags, and the files that they name."""

import json
import re
from pathlib import Path

import yaml

RETAINED = "_RetainedState"
_SWITCHES = """aic-hw convert-to-fp16 mxfp6-matmul retained-state allow-mxint8-mdp-io
    aic-enable-depth-first sub-functions split-retained-state-io split-model-io time-passes
    user-tiled"""
_PATHS = """m network-specialization-config custom-IO-list-file mdp-load-partition-config
    mdp-dump-partition-config node-precision-info aic-binary-dir"""


class Rejected(Exception):
    """The compiler prints this and exits."""


def require(condition, reason):
    if not condition:
        raise Rejected(reason)


def read_flags(arguments, version):
    # What may follow the name of each flag.
    forms = {
        **dict.fromkeys(_SWITCHES.split(), ""),
        **dict.fromkeys(_PATHS.split(), "=.+"),
        **dict.fromkeys(
            ["aic-num-cores", "mos", "mdts-mos", "ols", "size-split-granularity"], r"=[1-9]\d*"
        ),
        "aic-pmu-recipe": r"=\w+",
        "aic-hw-version": "=ai[12]00" if version >= (1, 21) else r"=2\.0",
        "operators-supported": "=onnx",
    }
    needed = ["aic-hw", "m", "aic-binary-dir"]
    if version < (1, 21, 6):
        forms["compile-only"] = ""
        needed.append("compile-only")
    flags = {}
    for argument in arguments:
        name, equals, value = argument[1:].partition("=")
        require(argument.startswith("-") and name in forms, f"Unknown option: {argument}")
        require(re.fullmatch(forms[name], equals + value), f"Invalid value: {argument}")
        require(name not in flags, f"Option given twice: -{name}")
        flags[name] = value
    if "operators-supported" not in flags:
        for name in needed:
            require(name in flags, f"Missing option: -{name}")
    if "mxfp6-matmul" in flags:
        require("convert-to-fp16" in flags, "-mxfp6-matmul needs -convert-to-fp16")
    return flags


def read_specializations(path, version):
    if path is None:
        return [{}]
    entries = json.loads(Path(path).read_text())["specializations"]
    require(entries, "No specializations")
    if version >= (1, 22):
        for entry in entries:
            require(set(entry) == {"name", "symbols"}, "A specialization needs name and symbols")
        require(len({e["name"] for e in entries}) == len(entries), "Duplicate specialization name")
        entries = [entry["symbols"] for entry in entries]
    values = [value for entry in entries for value in entry.values()]
    for value in values:
        require(
            isinstance(value, str),
            f"[json.exception.type_error.302] type must be string, but is {json.dumps(value)}",
        )
    for value in values:
        require(re.fullmatch(r"[1-9]\d*", value), f"Invalid size in a specialization: {value}")
    entries = [{name: int(size) for name, size in entry.items()} for entry in entries]

    prefill, decode = set(), set()
    for entry in entries:
        if "comp_ctx_lengths" in entry:
            decodes = entry.get("seq_len", 1) == entry.get("num_logits_to_keep", 1)
            (decode if decodes else prefill).add(entry["comp_ctx_lengths"])
    require(not prefill & decode, f"Prefill and decode share comp_ctx_lengths {prefill & decode}")
    return entries


def read_custom_io(path, float_tensors):
    precisions = {}
    entries = yaml.safe_load(Path(path).read_text()) if path else []
    require(isinstance(entries, list), "Custom IO must be a list")
    for entry in entries:
        require(set(entry) == {"IOName", "Precision"}, f"Invalid custom IO entry: {entry}")
        name, precision = entry["IOName"], entry["Precision"]
        require(name in float_tensors, f"Custom IO: {name} is not a float input or output")
        require(name not in precisions, f"Custom IO: {name} is listed twice")
        require(precision in ("float", "float16", "mxint8"), f"Unsupported precision {precision}")
        precisions[name] = precision
    for name in float_tensors:
        if name + RETAINED in float_tensors:
            require(
                precisions.get(name) == precisions.get(name + RETAINED),
                f"Custom IO must list {name} and {name}{RETAINED} with one precision",
            )
    return precisions


def read_partition(path, cores):
    """Give the number of chips, and of stages."""
    if path is None:
        return 1, 1
    config = json.loads(Path(path).read_text())
    require(set(config) <= {"connections", "partitions"}, "Unknown key in the partition config")
    require(all(part["name"] for part in config["partitions"]), "A partition needs a name")
    devices = [device for part in config["partitions"] for device in part["devices"]]
    ids = [device["deviceId"] for device in devices]
    require(len(ids) > 1, "A partition config needs more than one device")
    require(ids == list(range(len(ids))), f"Partition device ids must count from 0: {ids}")
    require(all(d["numCores"] == cores for d in devices), "numCores differs from -aic-num-cores")
    for connection in config.get("connections", []):
        peers = set(connection["devices"])
        valid = connection["type"] == "p2p" and peers <= set(ids) and len(peers) <= 16
        require(valid, f"Invalid connection: {connection}")
    return len(ids), len(config["partitions"])


def read_node_precision(path, node_outputs):
    """The outputs of the nodes that stay float32."""
    listed = set(yaml.safe_load(Path(path).read_text())["FP32NodeInstanceNames"] if path else ())
    unknown = sorted(listed - node_outputs)
    require(not unknown, f"Node precision info names unknown outputs: {unknown}")
    return listed
