"""Read a model's sentence-transformers files, which list the modules after the transformer."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from vllm_qaic.checkpoints.dense import Dense
from vllm_qaic.errors import CheckpointError, QaicError, UnsupportedError
from vllm_qaic.features.pooling import colbert
from vllm_qaic.features.pooling.dense import build_layer
from vllm_qaic.features.pooling.modules import Modules
from vllm_qaic.features.pooling.prompts import read_prompts
from vllm_qaic.features.pooling.similarity import OF_TOKENS, OF_VECTORS
from vllm_qaic.fields import Fields
from vllm_qaic.model_files import read_bytes, read_json

# By their names in newer files, and in older ones.
_METHODS = {
    **dict.fromkeys(("cls", "cls_token"), "CLS"),
    **dict.fromkeys(("mean", "mean_tokens"), "MEAN"),
    **dict.fromkeys(("max", "max_tokens"), "MAX"),
    **dict.fromkeys(("weightedmean", "weightedmean_tokens"), "WEIGHTED_MEAN"),
    "lasttoken": "LAST",
}
_OLDER_MODES = "cls_token mean_tokens max_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_GENERAL_FILE = "config_sentence_transformers.json"
# Older releases named this file after the architecture. The first that exists counts.
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_OUTPUTS = ("last_hidden_state", "logits")

# For the model as a whole, for an entry of modules.json, and for each kind of module.
FIELDS = {
    "model": Fields(
        """__version__ prompts default_prompt_name similarity_fn_name truncate_dim activation_fn
        keep_in_fp32_modules""",
        {"model_type": ["sentencetransformer", "crossencoder"]},
    ),
    "entry": Fields("idx name path type"),
    "Transformer": Fields(
        "max_seq_length unpad_inputs",
        {
            "do_lower_case": [True, False],
            "transformer_task": ["feature-extraction", "sequence-classification"],
            "module_output_name": ["token_embeddings", "scores"],
            "modality_config": [
                {"text": {"method": "forward", "method_output_name": name}} for name in _OUTPUTS
            ],
            **{name: [] for name in ("processing_kwargs", "query_expansion")},
            **{name: [] for name in ("query_length", "document_length")},
        },
    ),
    "Pooling": Fields(
        "embedding_dimension word_embedding_dimension pooling_mode include_prompt "
        + " ".join(f"pooling_mode_{mode}" for mode in _OLDER_MODES.split())
    ),
    "Dense": Fields(
        "in_features out_features bias activation_function module_input_name module_output_name",
        {"use_residual": []},
    ),
    "Normalize": Fields("module_input_name module_output_name"),
}
# The same for a model that scores by late interaction.
_LATE_FIELDS = FIELDS | {
    "model": Fields(
        f"""__version__ prompts default_prompt_name similarity_fn_name keep_in_fp32_modules
        {colbert.PYLATE_FIELDS}""",
        {"model_type": ["colbert", "multivectorencoder", "sentencetransformer"]},
    ),
    "Transformer": Fields(
        f"{FIELDS['Transformer'].free} query_expansion query_length document_length",
        FIELDS["Transformer"].limited,
    ),
    "MultiVectorMask": Fields("skiplist_words skiplist_tasks", {"keep_only_token_ids": []}),
}
_PYLATE_DENSE = "pylate.models.Dense.Dense"


class SavedModel:
    """A model's sentence-transformers files. A model that has none gives the defaults."""

    def __init__(
        self,
        model: str,
        revision: str | None,
        token: str | bool | None = None,
        is_colbert: bool = False,
    ) -> None:
        self._model = model
        self._revision = revision
        self._token = token
        with self._named_errors():
            self.listed = list(self._json("modules.json") or ())
            types = [module["type"] for module in self.listed]
            self._kinds = [name.rpartition(".")[2] for name in types]
            for module, name in zip(self.listed, types, strict=True):
                FIELDS["entry"].check(module, "A module in modules.json")
                if not (name.startswith("sentence_transformers.") or name == _PYLATE_DENSE):
                    raise UnsupportedError(f"The module {name} is not supported.")
            kind = (self._json(_GENERAL_FILE) or {}).get("model_type")
            is_saved_so = kind in ("ColBERT", "MultiVectorEncoder") or _PYLATE_DENSE in types
            self.late_interaction = is_colbert or is_saved_so
            self._general = self._read("model", _GENERAL_FILE)
            found = (self._read("Transformer", name) for name in _TRANSFORMER_FILES if self.listed)
            self.transformer: dict[str, Any] = next(filter(None, found), {})
        length = self.transformer.get("max_seq_length")
        if length is not None and not (type(length) is int and length > 0):
            raise CheckpointError(f"{model} has max_seq_length={length!r}. Give a whole number.")

    def max_length(self) -> int | None:
        """The number of tokens to which sentence-transformers cuts a text, if the files say."""
        length = self.transformer.get("max_seq_length")
        if length is None and self.listed:
            # Newer releases save it with the tokenizer.
            with self._named_errors():
                length = (self._json("tokenizer_config.json") or {}).get("model_max_length")
        return length if type(length) is int and length > 0 else None

    def _activation(self, older: str | None) -> str | None:
        """The class name of a cross-encoder's activation."""
        name = self._general.get("activation_fn") or older
        if name and not str(name).startswith("torch.nn.modules."):
            raise UnsupportedError(f"The activation {name} is not one of torch's.")
        return name

    def method(self) -> str:
        """The method of the Pooling module: CLS, MEAN, WEIGHTED_MEAN, MAX or LAST."""
        with self._named_errors():
            settings = self._settings(1)
            prefix = "pooling_mode_"
            flags = [k.removeprefix(prefix) for k, on in settings.items() if on and prefix in k]
            modes = settings.get("pooling_mode") or flags
            name = modes if isinstance(modes, str) else " and ".join(modes)
        if name not in _METHODS:
            raise UnsupportedError(f"The model pools by {name!r}, which is not supported.")
        return _METHODS[name]

    def after_pooling(self, width: int) -> Modules:
        """The modules that follow Pooling, in an embedder whose hidden size is `width`."""
        normalises = self._kinds[-1] == "Normalize"
        layers = range(2, len(self._kinds) - normalises)
        self._require(["Pooling", *["Dense"] * len(layers), *["Normalize"] * normalises])
        with self._named_errors():
            if normalises:
                _require_output(self._settings(-1), "sentence_embedding")
            truncate_dim = self._general.get("truncate_dim")
            if truncate_dim is not None and not (type(truncate_dim) is int and truncate_dim > 0):
                raise CheckpointError(f"truncate_dim={truncate_dim!r} is no width.")
            pools_prompt = bool(self._settings(1).get("include_prompt", True))
            return Modules(
                self._dense(layers, width, "sentence_embedding"),
                normalises,
                truncate_dim,
                read_prompts(self._general, {}, pools_prompt),
                similarity=self._similarity(OF_VECTORS),
            )

    def after_tokens(self, width: int) -> Modules:
        """The modules that each token's vector goes through, for late interaction."""
        if not self.listed:
            with self._named_errors():
                late = colbert.from_metadata(self._json("artifact.metadata") or {})
            prompts = read_prompts({}, late.markers, pooled=True)
            return Modules((), True, prompts=prompts, late_interaction=late, similarity="maxsim")
        layers = range(1, 1 + self._kinds.count("Dense"))
        last = [kind for kind in ("MultiVectorMask", "Normalize") if kind in self._kinds]
        self._require([*["Dense"] * len(layers), *last])
        with self._named_errors():
            for index in range(layers.stop, len(self._kinds)):
                settings = self._settings(index)
                _require_output(settings, "token_embeddings", default="token_embeddings")
            mask = self._settings(layers.stop) if "MultiVectorMask" in last else None
            late = colbert.from_modules(self._general, self.transformer, mask)
            # PyLate normalises with no module for it.
            lists_all = self._general.get("model_type") == "MultiVectorEncoder"
            return Modules(
                self._dense(layers, width, "token_embeddings"),
                "Normalize" in last or not lists_all,
                prompts=read_prompts(self._general, late.markers, pooled=True),
                late_interaction=late,
                # The first PyLate models name the cosine, which then meant that of two tokens.
                similarity=self._similarity(OF_TOKENS, same_as_default="cosine"),
            )

    def after_classifier(self, labels: int, older_activation: str | None) -> Modules:
        """The modules that follow the classifier, given the activation in its config.json."""
        activation = self._activation(older_activation)
        # sentence-transformers passes over an embedder's modules when it scores with its weights.
        is_embedders = self._general.get("model_type") != "CrossEncoder"
        if not self.listed or (is_embedders and {*self._kinds[1:]} <= {"Pooling", "Normalize"}):
            return Modules(activation=activation)
        layers = range(1, len(self._kinds))
        self._require(["Dense"] * len(layers))
        with self._named_errors():
            dense = self._dense(layers, labels, "scores")
            prompts = read_prompts(self._general, {}, pooled=True)
            return Modules(dense, prompts=prompts, activation=activation)

    def _require(self, following: list[str]) -> None:
        if self._kinds != ["Transformer", *following]:
            raise UnsupportedError(
                f"modules.json has {', '.join(self._kinds)}. After the Transformer, an embedder "
                "may have Pooling, Dense layers and Normalize, and a cross-encoder Dense layers. "
                "Late interaction may have Dense layers, MultiVectorMask and Normalize."
            )

    def _similarity(self, known: Collection[str], same_as_default: str = "") -> str:
        """The saved name, or else the first that is known."""
        name = (self._general.get("similarity_fn_name") or same_as_default).lower()
        if name == same_as_default:
            return next(iter(known))
        Fields("", {"similarity_fn_name": known}).check({"similarity_fn_name": name}, _GENERAL_FILE)
        return name

    def _dense(self, indices: range, width: int, output: str) -> tuple[Dense, ...]:
        layers = []
        for index in indices:
            settings = self._settings(index)
            name = f"{self.listed[index]['path']}/model.safetensors"
            default = output if self.late_interaction else "sentence_embedding"
            _require_output(settings, output, default)
            activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
            if activation not in _ACTIVATIONS:
                raise UnsupportedError(f"The activation_function {activation} is not supported.")
            if (weights := read_bytes(self._model, name, self._revision, self._token)) is None:
                raise CheckpointError(f"{self._model} lacks {name}, which modules.json calls for.")
            layers.append(Dense(weights, activation))
            linear = build_layer(layers[-1])[0]
            if (linear.in_features, linear.bias is not None) != (width, settings.get("bias", True)):
                raise CheckpointError(f"{name} does not fit its config, or the layer before it.")
            width = linear.out_features
        return tuple(layers)

    def _settings(self, index: int) -> dict[str, Any]:
        kind = self._kinds[index]
        name = f"{self.listed[index]['path']}/config.json"
        settings = self._read(kind, name)
        if not settings and kind != "Normalize":
            raise CheckpointError(f"{self._model} lacks {name}, which modules.json calls for.")
        return settings

    def _read(self, kind: str, name: str) -> dict[str, Any]:
        settings = dict(self._json(name) or {})
        (_LATE_FIELDS if self.late_interaction else FIELDS)[kind].check(settings, name)
        return settings

    def _json(self, name: str) -> Any:  # noqa: ANN401
        return read_json(self._model, name, self._revision, self._token)

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except QaicError:
            raise
        except Exception as error:  # Whatever a malformed file makes torch or safetensors raise.
            raise CheckpointError(
                f"The sentence-transformers files of {self._model} are malformed: {error!r}"
            ) from None


def _require_output(
    settings: dict[str, Any], output: str, default: str = "sentence_embedding"
) -> None:
    """Refuse a module that reads or writes any output but this one, as no other is computed."""
    source = settings.get("module_input_name") or default
    names = {"module_input_name": source, "module_output_name": settings.get("module_output_name")}
    Fields("", dict.fromkeys(names, (output,))).check(names, "A module in modules.json")
