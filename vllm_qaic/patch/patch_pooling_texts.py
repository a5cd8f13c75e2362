"""Give texts the prompts and markers, and scores the similarity, that a model's files ask for."""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import POOLING

if TYPE_CHECKING:
    from vllm import PoolingRequestOutput
    from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor as Processor
    from vllm.entrypoints.pooling.typing import OfflineScoringInputsContext, PoolingServeContext

    from vllm_qaic.features.pooling.texts import Record

_EMBED = "vllm.entrypoints.pooling.embed.io_processor:EmbedIOProcessor"


def _render(stock: Callable) -> Callable:
    def render(self: "Processor", render_params: "Record") -> "Record":
        from vllm_qaic.features.pooling.texts import TextRenderer

        pooling = self.vllm_config.qaic_pooling
        if pooling is None or self.renderer.tokenizer is None:
            return stock(self, render_params)
        if not hasattr(self, "qaic_texts"):
            self.qaic_texts = TextRenderer(pooling, self.renderer.tokenizer)
        return self.qaic_texts.render(functools.partial(stock, self), render_params)

    return render


def _with_prompt_name(stock: Callable) -> Callable:
    def factory(self: "Processor", ctx: "PoolingServeContext") -> list["Record"]:
        from vllm_qaic.features.pooling.texts import PROMPT_NAME

        name = getattr(ctx.request, PROMPT_NAME, None)
        return [record | {PROMPT_NAME: name} for record in stock(self, ctx)]

    return factory


def _with_input_type(stock: Callable) -> Callable:
    """Cohere's route names a prompt by `input_type`. vLLM would add it as a chat's system turn."""

    def factory(self: "Processor", ctx: "PoolingServeContext") -> list["Record"]:
        from vllm_qaic.features.pooling.texts import PROMPT_NAME

        request = ctx.request
        name = ctx.request.input_type
        saved = self.vllm_config.qaic_pooling.modules.prompts.by_name
        # vLLM's table may come from config.json instead.
        is_saved = name in saved and (self.task_instructions or {}).get(name) == saved[name]
        if not is_saved or request.images is not None or request.inputs is not None:
            return stock(self, ctx)
        ctx.request = request.model_copy(update={"input_type": None})
        return [record | {PROMPT_NAME: name} for record in stock(self, ctx)]

    return factory


def _with_roles(records: Iterable["Record"], queries: int) -> Iterator["Record"]:
    from vllm_qaic.features.pooling.texts import ROLE

    for index, record in enumerate(records):
        yield record | {ROLE: "query" if index < queries else "document"}


def _with_roles_online(stock: Callable) -> Callable:
    def factory(self: "Processor", ctx: "PoolingServeContext") -> list["Record"]:
        records = _with_prompt_name(stock)(self, ctx)
        return list(_with_roles(records, ctx.n_queries))

    return factory


def _with_roles_offline(stock: Callable) -> Callable:
    def factory(self: "Processor", ctx: "OfflineScoringInputsContext") -> tuple[Callable, int]:
        records, count = stock(self, ctx)
        return lambda: _with_roles(records(), len(ctx.scoring_data.data_1)), count

    return factory


def _scored(stock: Callable) -> Callable:
    def post_process(
        self: "Processor", outputs: list["PoolingRequestOutput"], n_queries: int
    ) -> list["PoolingRequestOutput"]:
        from vllm_qaic.features.pooling.similarity import OF_TOKENS, OF_VECTORS

        table = OF_VECTORS if self.pooling_task == "embed" else OF_TOKENS
        name = self.vllm_config.qaic_pooling.modules.similarity
        # An embedder that is set to token_embed has a name from the other table.
        similarity = table.get(name, next(iter(table.values())))
        vectors = [output.outputs.data.float() for output in outputs]
        # vLLM only pairs the records. Its own score would fail on a document with no vectors.
        for output, vector in zip(outputs, vectors, strict=True):
            output.outputs.data = vector.new_ones([1] * vector.ndim)
        pairs = stock(self, outputs, n_queries)
        for index, pair in enumerate(pairs):
            pair.outputs = similarity(vectors[index % n_queries], vectors[n_queries + index])
        return pairs

    return post_process


def _with_saved_pair(stock: Callable) -> Callable:
    def get_score_prompt(self: "Processor", data_1: str, data_2: str, **kwargs: Any) -> tuple:
        from vllm_qaic.features.pooling.texts import pair_as_saved

        lowers = bool((self.model_config.encoder_config or {}).get("do_lower_case"))
        pair = pair_as_saved(self.vllm_config.qaic_pooling, data_1, data_2, lowers)
        return stock(self, *pair, **kwargs)

    return get_score_prompt


_WRAPPERS = {
    "PoolingIOProcessor.render": _render,
    "PoolingIOProcessor.get_request_factory_online": _with_prompt_name,
    f"{_EMBED}._get_request_factory_cohere_online": _with_input_type,
    "BiEncoderIOProcessor.get_request_factory_online": _with_roles_online,
    "BiEncoderIOProcessor.get_request_factory_offline": _with_roles_offline,
    "BiEncoderIOProcessor._post_process": _scored,
    "LateInteractionIOProcessor._post_process": _scored,
    "CrossEncoderIOProcessor.get_score_prompt": _with_saved_pair,
}


def _build(scoring: ModuleType) -> dict[str, object]:
    replacements: dict[str, object] = {}
    for path, wrap in _WRAPPERS.items():
        stock = pkgutil.resolve_name(path if ":" in path else f"{scoring.__name__}:{path}")
        replacements[path] = functools.wraps(stock)(wrap(stock))
    return replacements


PATCH = Patch(
    name="patch_pooling_texts",
    module="vllm.entrypoints.pooling.scoring.io_processor",
    targets=dict.fromkeys(_WRAPPERS),
    why="vLLM ignores a sentence-transformers model's prompt, similarity and ColBERT markers",
    remove_when="vLLM follows config_sentence_transformers.json",
    build=_build,
    required=True,
    used_by=POOLING,
)
