"""Read YAML or JSON without losing what was typed: no key twice, and numbers keep their text."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path

import yaml

_MAX_BYTES = 2**20
# YAML's aliases can make a small file stand for a huge or an endless one.
_MAX_VALUES = 2**17
_MAX_DEPTH = 32
_TAG = "tag:yaml.org,2002:"
# No leading zero and no colon: YAML 1.1 reads 0123 as octal and 1:30 as 90, which nobody means.
_NUMBER = re.compile(
    r"[-+]?(0x[0-9a-fA-F_]+|0b[01_]+|(0|[1-9][0-9_]*)?(\.[0-9_]*)?([eE][-+]?\d+)?)"
)


class Number(str):
    """A number as it was typed. A flag's own parser knows whether 1.10 is a float or a name."""

    def value(self) -> int | float | str:
        """The int or float that the text spells, or else the text."""
        with contextlib.suppress(ValueError):
            return int(self, 0)
        with contextlib.suppress(ValueError):
            return float(self)
        return str(self)


def read_document(file: Path) -> object:
    """Parse a file into dicts, lists, text, Numbers, booleans and None. Raises a ValueError."""
    with file.open("rb") as stream:
        data = stream.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
    try:
        # JSON may hold tabs, which YAML forbids.
        if file.suffix.lower() == ".json":
            return json.loads(data, object_pairs_hook=_unique, parse_int=Number, parse_float=Number)
        root = yaml.compose(data, yaml.SafeLoader)
        return root and _YamlReader().read(root, 0)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (yaml.YAMLError, OverflowError) as error:  # The second is for an escape like \UFFFFFFFF.
        raise ValueError(str(error)) from None


def as_json(value: object) -> str:
    """Write part of a document as JSON, with its Numbers as numbers."""
    return json.dumps(_with_numbers(value, 0))


def as_yaml(value: object) -> str:
    """Write a document, in which each Number is as it was typed."""

    class Dumper(yaml.SafeDumper):
        """Keeps the representer of a Number from all other YAML."""

    def number(dumper: yaml.SafeDumper, text: Number) -> yaml.Node:
        return dumper.represent_scalar(
            dumper.resolve(yaml.ScalarNode, text, (True, False)), str(text)
        )

    Dumper.add_representer(Number, number)
    return yaml.dump(value, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def _with_numbers(value: object, depth: int) -> object:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(value, dict):
        return {key: _with_numbers(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item, depth + 1) for item in value]
    return value.value() if isinstance(value, Number) else value


def _unique(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key} is given twice")
        mapping[key] = value
    return mapping


class _YamlReader:
    """Builds values from YAML's nodes. PyYAML's own constructor would turn 0123456 into 42798."""

    def __init__(self) -> None:
        self._count = itertools.count()

    def read(self, node: yaml.Node, depth: int) -> object:
        """The value of a node that is `depth` levels below the root."""
        line = f"line {node.start_mark.line + 1}"
        kind = node.tag.removeprefix(_TAG)
        if depth > _MAX_DEPTH or next(self._count) > _MAX_VALUES:
            raise ValueError(f"{line} is nested too deeply, or repeats too much through aliases")
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return self._mapping(node, depth)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            return [self.read(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            if kind == "null":
                return None
            if kind == "bool" and node.value.lower() in yaml.SafeLoader.bool_values:
                return yaml.SafeLoader.bool_values[node.value.lower()]
            if kind in ("str", "int", "float", "timestamp", "value"):
                return _number_or_text(node, kind)
        raise ValueError(f"{line} has the tag {kind}, which is not supported")

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, object]:
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"the key in line {key.start_mark.line + 1} must be text")
        own = _unique((key.value, self.read(value, depth + 1)) for key, value in node.value)
        if any(key.tag == f"{_TAG}merge" and key.value == "<<" for key, _ in node.value):
            given = own.pop("<<")
            for merged in given if isinstance(given, list) else [given]:
                if not isinstance(merged, dict):
                    raise ValueError(f"<< in line {node.start_mark.line + 1} needs a mapping")
                own = merged | own
        return own


def _number_or_text(node: yaml.ScalarNode, kind: str) -> str:
    # PyYAML takes 1e-5 for text, and JSON and YAML 1.2 for a number.
    is_float = not node.style and re.fullmatch(r"-?[0-9.]+[eE][-+]?[0-9]+", node.value)
    is_number = (kind in ("int", "float") or is_float) and _NUMBER.fullmatch(node.value)
    return Number(node.value) if is_number else node.value
