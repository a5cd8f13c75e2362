"""Copy an engine's programs into one folder, with its model's files but for the weights."""

import fnmatch
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub

from vllm_qaic.checkpoints.draft_head import find_head_checkpoint
from vllm_qaic.errors import CheckpointError
from vllm_qaic.features.host_weights import HostWeights
from vllm_qaic.planner.settings import DRAFT
from vllm_qaic.store import LAST_USED, MANIFEST

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_TOKENIZER = (
    *("tokenizer*", "*vocab*", "merges.txt", "*_tokens*.json", "*.model", "*.tiktoken"),
    *("normalizer.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)
# A folder that starts with a digit is one of sentence-transformers' modules.
_MODEL = (
    *("config*.json", "*_config.json", "modules.json", "artifact.metadata", "*.py"),
    *(
        "chat_template.json",
        "LICENSE*",
        "NOTICE*",
        "[0-9]*/config.json",
        "[0-9]*/model.safetensors",
    ),
)


def copy_programs(main: Path, others: Mapping[str, Path], folder: Path) -> None:
    """Make `folder` from the cache's entries. Each other program gets a subfolder."""
    own_files = shutil.ignore_patterns(MANIFEST, f".{MANIFEST}.*", LAST_USED)
    shutil.copytree(main, folder, ignore=own_files)
    for role, entry in others.items():
        shutil.copytree(entry, folder / role, ignore=own_files)
    # The cache's entries are private, and a server may run as another user.
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def copy_model(config: "VllmConfig", folder: Path) -> None:
    """Add the configs, the tokenizer, and the few weights that the host applies."""
    model = config.model_config
    plan = config.qaic_plan
    _copy(model.model, model.revision, model.hf_token, _MODEL, folder)
    if model.hf_config_path:
        _copy(model.hf_config_path, model.revision, model.hf_token, ("config.json",), folder)
    _copy(model.tokenizer, model.tokenizer_revision, model.hf_token, _TOKENIZER, folder)
    target_ids = None
    if plan.draft:
        draft = config.speculative_config
        _copy(draft.model, draft.revision, model.hf_token, _MODEL, folder / DRAFT)
        if plan.draft.model.head:
            target_ids = find_head_checkpoint(config, plan.device.computes).target_ids()
    head = config.qaic_pooling.modules.dense if config.qaic_pooling else ()
    HostWeights(head, None if target_ids is None else target_ids.tolist()).write(folder)


def _copy(
    model: str, revision: str | None, token: str | bool | None, names: tuple[str, ...], to: Path
) -> None:
    home = Path(model)
    if not home.is_dir():
        try:
            found = huggingface_hub.snapshot_download(
                model, revision=revision, token=token, allow_patterns=[*names]
            )
        except Exception as error:  # The hub's client raises those of its HTTP library too.
            raise CheckpointError(f"Cannot fetch the small files of {model}: {error}") from None
        home = Path(found)
    for file in filter(Path.is_file, (*home.glob("*"), *home.glob("*/*"))):
        name = file.relative_to(home).as_posix()
        # To fnmatch, a star stands for a slash too.
        if any(fnmatch.fnmatch(name, own) and own.count("/") == name.count("/") for own in names):
            (to / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, to / name)
