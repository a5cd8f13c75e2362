# /// script
# dependencies = ["kserve", "kubernetes<35", "pyyaml"]
# ///
"""Check deploy/kserve against the API's models: uv run ci_scripts/check_manifests.py

KServe's package conflicts with vLLM's dependencies, so it gets an environment of its own.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import kserve.models
import kubernetes.client
import yaml

PLAIN = {"str": str, "int": int, "bool": bool, "object": object}


def problems(value: object, kind: str, path: str) -> Iterator[str]:
    """Each way in which `value` is not of the OpenAPI type `kind`. `path` says where it is."""
    item = re.fullmatch(r"list\[(.+)\]|dict\(str, (.+)\)", kind, re.IGNORECASE)
    if not isinstance(value, PLAIN.get(kind) or (list if item and item[1] else dict)):
        yield f"{path} is not a {kind}"
    elif item:
        for key, part in enumerate(value) if item[1] else value.items():
            yield from problems(part, item[1] or item[2], f"{path}[{key}]")
    elif kind not in PLAIN:
        model = getattr(kserve.models, kind, None) or getattr(kubernetes.client, kind)
        fields = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
        for key, part in value.items():
            if key in fields:
                yield from problems(part, fields[key], f"{path}.{key}")
            else:
                yield f"{path}.{key} is not a field of {kind}"


def main() -> None:
    found = []
    for file in (Path(__file__).parents[1] / "deploy/kserve").glob("*.yaml"):
        manifest = yaml.safe_load(file.read_bytes())
        release = manifest["apiVersion"].removeprefix("serving.kserve.io/").capitalize()
        found += problems(manifest, release + manifest["kind"], file.name)
        print(f"Read {file.name}")
    sys.exit("\n".join(found) or 0)


if __name__ == "__main__":
    main()
