"""The config that a program was compiled from, and how another differs from it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

# No graph depends on these. A checkpoint's quantisation shows in the hashes of its weights.
_INCIDENTAL = re.compile(
    r"_name_or_path|architectures|auto_map|dtype|transformers_\w+|quantization_config|use_cache"
    r"|(bos|eos)_token_id|id2label|label2id|problem_type|initializer_\w+|\w*(dropout|pdrop)\w*"
    r"|output_(attentions|hidden_states|router_logits)|return_dict|qaic_with_images"
    r"|given_layers"
)


@dataclass(frozen=True)
class ModelRecord:
    """A config's fields by their dotted names, and the libraries that filled them in."""

    libraries: dict[str, str]
    fields: dict[str, Any]

    @classmethod
    def of(cls, config: Mapping[str, Any], libraries: dict[str, str]) -> "ModelRecord":
        """The record of a config's JSON, after any `hf_overrides`."""
        return cls(libraries, dict(_flatten(config)))

    def differences(self, given: "ModelRecord", task: str) -> list[tuple[str, object, object]]:
        """Each field that differs, with its value here and in `given`. The type comes first."""
        names = self.fields.keys() | given.fields.keys()
        if self.libraries != given.libraries:
            # Their releases add and drop fields.
            names = self.fields.keys() & given.fields.keys()
        if task == "generate":
            # Only an encoder's positions, and a classifier's last token, depend on it.
            names = {name for name in names if "pad_token_id" not in name}
        ordered = sorted(names, key=lambda name: (name != "model_type", name))
        values = ((name, self.fields.get(name), given.fields.get(name)) for name in ordered)
        return [(name, ours, theirs) for name, ours, theirs in values if ours != theirs]


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in config.items():
        # `type` is an older name of `rope_type`, which some configs keep beside it.
        if _INCIDENTAL.fullmatch(name) or (name == "type" and "rope_type" in config):
            continue
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
