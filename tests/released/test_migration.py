"""A program.json of version 2 gives the inputs and the sizes that its release gave.

`specs.json` has the spec of a program with each feature, and what that release made of it.
"""

import json
from pathlib import Path

import pytest

from vllm_qaic.program.description import read_description

RELEASE = Path(__file__).with_name("cdea829")
RECORDED = json.loads((RELEASE / "specs.json").read_bytes())


@pytest.mark.parametrize("feature", RECORDED)
def test_each_feature_is_migrated(feature, tmp_path):
    old = RECORDED[feature]
    fields = dict(format_version=2, backend="card", spec=old["spec"], size={}, chips=1, files={})
    (tmp_path / "program.json").write_text(json.dumps(fields))
    spec = read_description(tmp_path).spec
    assert spec.specialisations() == old["specialisations"]
    inputs = getattr(spec, "inputs", ())
    assert sorted([given.name, given.width] for given in inputs) == old["inputs"]
    kinds = {type(own).__name__ for own in spec.passes}
    assert {"rings": "Rings", "experts": "ExpertForms", "pooling": "Pool"}.get(feature) in {
        *kinds,
        None,
    }
