"""Read how an engine pools, from its arguments and the model's sentence-transformers files."""

import dataclasses
import logging
from typing import TYPE_CHECKING

from vllm_qaic.checkpoints.head_weights import HeadWeights
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import PoolingKeys, Purpose
from vllm_qaic.config.tables import Scope, given
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.host_weights import read_host_weights
from vllm_qaic.features.pooling.modules import Modules, Pooling
from vllm_qaic.features.pooling.saved_model import SavedModel
from vllm_qaic.features.pooling.tasks import CLASSIFYING_TASKS, TOKEN_TASKS
from vllm_qaic.models import pooling_heads as heads
from vllm_qaic.models.measure import measure
from vllm_qaic.planner.pooling import gives_every_token
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import PoolingSettings

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")

_TASKS = ("embed", "classify", *TOKEN_TASKS)


def convert_for_task(args: "EngineArgs", config: QaicConfig) -> None:
    """Have vLLM load the model as a classifier, if the plugin's `task` setting asks for one."""
    if args.convert == "auto" and config.pooling.task in ("classify", "score"):
        args.convert = "classify"


def schedule_whole_texts(args: "EngineArgs") -> None:
    """Switch off the scheduler's features that need state to last from one step to the next."""
    for name in ("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling"):
        if getattr(args, name):
            logger.info("%s has no effect: a pooling engine takes each text in one step.", name)
        setattr(args, name, False)
    args.long_prefill_token_threshold = 0


def read_pooling(model: "ModelConfig", keys: PoolingKeys, width: int) -> PoolingSettings:
    """The task, the method and the modules, for a model whose hidden size is `width`."""
    saved = _saved_model(model)
    tasks = heads.possible_tasks(model, bool(saved and saved.late_interaction))
    task = _choose_task(model, keys, tasks)
    _check_step_pooling(model, task)
    method, modules = _resolve_head(model, keys, task, saved, width)
    own = heads.classifier_task(model, task) if task in CLASSIFYING_TASKS else None
    classifier = (measure(model.hf_config, own), own) if own else None
    length = saved.max_length() if saved else None
    return PoolingSettings(task, tasks, method, modules, length, classifier)


def refuse_to_pool_images(model: "ModelConfig", config: QaicConfig) -> None:
    """Refuse the settings for pooling in an engine that only encodes images."""
    asked = [
        name for name in given(config, Scope.POOLING) if name not in ("task", "pooling_device")
    ]
    asked += (f"pooler_config.{name}" for name in sorted(_set_by_user(model) - {"task"}))
    if SavedModel(model.model, model.revision, model.hf_token).listed:
        asked.append("the model's modules.json")
    if model.convert_type == "classify":
        asked.append("classification")
    if asked:
        raise UnsupportedError(
            f"With runner='pooling', {model.hf_config.model_type} gives its images' vectors to a "
            f"second engine and pools nothing, so {asked[0]} is not supported."
        )


def _choose_task(model: "ModelConfig", keys: PoolingKeys, possible: tuple[str, ...]) -> str:
    """The task that requests have: the one that is asked for, or else the model's own."""
    asked = model.pooler_config.task
    if asked not in (None, *_TASKS):
        raise UnsupportedError(f"vllm-qaic pools for the tasks {', '.join(_TASKS)} only.")
    task = asked or possible[0]
    classifies = keys.task in ("classify", "score")
    rewards = keys.task == "reward" and task == "token_classify"
    if keys.task and not rewards and classifies != (task in CLASSIFYING_TASKS):
        if asked:
            raise ConfigError(f"task={keys.task!r} disagrees with pooler_config's {asked!r}.")
        task = "classify" if classifies else "embed"
    # The check of the checkpoint's tensors finds out whether an embedder has a classifier.
    if task not in possible and (task, possible[0]) != ("classify", "embed"):
        raise ConfigError(
            f"{model.architecture} has no head for the task {task}. Its tasks are "
            f"{', '.join(possible)}: set one of them, or none."
        )
    if heads.label_tokens(model) is not None and model.convert_type != "classify":
        raise ConfigError("classifier_from_token makes a classifier: set convert='classify'.")
    return task


def _saved_model(model: "ModelConfig") -> SavedModel | None:
    """The model's sentence-transformers files, unless classifier_from_token overrides them."""
    if heads.label_tokens(model) is None:
        return SavedModel(model.model, model.revision, model.hf_token, heads.is_colbert(model))
    logger.info("classifier_from_token gives the head, so no sentence-transformers file is read.")
    return None


def _check_step_pooling(model: "ModelConfig", task: str) -> None:
    if model.pooler_config.tok_pooling_type != "STEP":
        for name in sorted({"step_tag_id", "returned_token_ids"} & _set_by_user(model)):
            raise ConfigError(f"{name} needs tok_pooling_type='STEP' in pooler_config.")
    elif task not in TOKEN_TASKS:
        raise ConfigError(f"STEP pooling is for the tasks {' and '.join(TOKEN_TASKS)}: set one.")


def _set_by_user(model: "ModelConfig") -> set[str]:
    """The fields of pooler_config that the user gave."""
    return {name for name, source in model._pooler_config_sources.items() if source == "user"}


def _resolve_head(
    model: "ModelConfig", keys: PoolingKeys, task: str, saved: SavedModel | None, width: int
) -> tuple[str, Modules]:
    """Choose the pooling method and the modules after it.

    The user's settings override the model's files, which override vLLM's default.
    """
    pooler = model.pooler_config
    users = _set_by_user(model)
    chosen = pooler.seq_pooling_type if "seq_pooling_type" in users else None
    if keys.pooling_method:
        chosen = keys.pooling_method.upper().replace("AVG", "MEAN")
    classifies = task in CLASSIFYING_TASKS
    switch, other = ("softmax", "normalize") if classifies else ("normalize", "softmax")
    if getattr(keys, other):
        raise ConfigError(f"{other} does not apply to the task {task}. Remove it.")
    if getattr(keys, switch) is not None:
        pooler.use_activation = getattr(keys, switch)
        users.add("use_activation")

    if saved and saved.transformer.get("do_lower_case"):
        # vLLM reads this only from a file that has max_seq_length too.
        model.encoder_config = saved.transformer
    if classifies or saved is None:
        if chosen not in (None, model._model_info.default_seq_pooling_type):
            raise UnsupportedError("A classifier's head has its own pooling: leave that unset.")
        if saved is None:
            return "LAST", Modules()
        return "LAST", saved.after_classifier(
            heads.count_labels(model), heads.saved_activation(model)
        )
    if saved.late_interaction:
        if chosen:
            raise UnsupportedError("Late interaction pools nothing: leave the method unset.")
        modules = saved.after_tokens(width)
        chosen = pooler.seq_pooling_type
    elif saved.listed:
        modules = saved.after_pooling(width)
    else:
        return chosen or pooler.seq_pooling_type, Modules()
    if "use_activation" in users:
        modules = dataclasses.replace(modules, normalises=False)
    else:
        pooler.use_activation = modules.normalises
    return chosen or saved.method(), modules


def make_pooling(vllm_config: "VllmConfig", plan: Plan) -> Pooling | None:
    """What the host does around the planned program, with the weights of any head that it has."""
    if (settings := plan.settings.pooling) is None:
        return None
    config = plan.settings.config
    modules = settings.modules
    classifies_on_host = settings.task in CLASSIFYING_TASKS and plan.spec.task == "embed"
    has_head = modules.late_interaction or classifies_on_host
    if has_head and (saved := read_host_weights(config.program.qpc_path)) and saved.head:
        modules = dataclasses.replace(modules, dense=saved.head)
    # A front end with no worker has no use for weights.
    elif has_head and config.program.purpose is Purpose.SERVE:
        weights = HeadWeights(vllm_config, plan.main.model.size.hidden_size)
        dense = modules.dense
        dense = (
            weights.projection(dense) if modules.late_interaction else weights.classifier() + dense
        )
        modules = dataclasses.replace(modules, dense=dense)
    adds_prompt = config.pooling.add_prompt is not False
    every_token = gives_every_token(plan.spec)
    return Pooling(
        settings.task, settings.tasks, settings.method, modules, adds_prompt, every_token
    )
