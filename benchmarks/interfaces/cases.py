"""Each engine that is timed, and its features' small and large inputs."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.interfaces import inputs
from benchmarks.interfaces.inputs import SMOLLM, completions, sentences

TEXT = dict(max_model_len=1024, max_num_seqs=8)
_PERSON = dict(name=dict(type="string", maxLength=12), age=dict(type="integer"))
# Too long a list to end within the tokens that are asked for.
PEOPLE = dict(
    type="array", minItems=40, items=dict(type="object", properties=_PERSON, required=[*_PERSON])
)


class Engine(NamedTuple):
    """A model with its settings. `features` has each one's inputs, by what they are."""

    model: str
    settings: dict
    features: dict[str, dict[str, Callable[[], dict]]]
    # If so, `LLM` is also timed in MXFP6, and beside transformers or sentence-transformers.
    has_encoder: bool = False
    adapters: tuple[str, ...] = ()


def _text(count=48, **more):
    sizes = {"1 x 60": (1, 60), "8 x 400": (8, 400)}
    return {
        f"{name}/{count}": functools.partial(completions, *size, count, **more)
        for name, size in sizes.items()
    }


def _made(folder: Path, make: Callable[[Path], None]) -> str:
    if not folder.exists():
        make(folder.with_suffix(".part"))
        folder.with_suffix(".part").rename(folder)
    return str(folder)


def unquantised(folder):
    features = {"No quantisation": _text(), "Grammars": _text(schema=PEOPLE)}
    return Engine(SMOLLM, TEXT, features | {"Prompt logprobs": _text(1, prompt_logprobs=5)})


def four_bit(folder):
    return Engine(_made(folder / "awq", inputs.four_bit_model), TEXT, {"4-bit weights": _text()})


def experts(folder):
    model = _made(folder / "experts", functools.partial(inputs.random_model, "qwen3_moe"))
    return Engine(model, TEXT, {"Experts": _text()})


def hybrids(folder):
    model = _made(folder / "hybrid", functools.partial(inputs.random_model, "qwen3_5_text"))
    return Engine(model, TEXT, {"Hybrids": _text()})


def lora(folder):
    made = _made(folder / "adapters", inputs.adapters)
    adapters = tuple(f"{made}/{number}" for number in range(1, 5))
    return Engine(
        SMOLLM, TEXT | dict(enable_lora=True, max_loras=4), {"LoRA": _text()}, False, adapters
    )


def embeddings(folder):
    sizes = {f"{n} texts": lambda n=n: dict(method="embed", texts=sentences(n)) for n in (4, 500)}
    return Engine("sentence-transformers/all-MiniLM-L6-v2", {}, {"Embeddings": sizes}, True)


def reranking(folder):
    asked = dict(method="rerank", query="Who may distribute the work?")
    sizes = {f"{n} texts": lambda n=n: asked | dict(texts=sentences(n)) for n in (10, 300)}
    return Engine("cross-encoder/ms-marco-MiniLM-L6-v2", {}, {"Reranking": sizes}, True)


def whisper(folder):
    sizes = {f"{n} x 6 s": functools.partial(inputs.clips, n, folder) for n in (1, 8)}
    return Engine(
        "openai/whisper-tiny", dict(max_model_len=448, max_num_seqs=8), {"Whisper": sizes}, True
    )


def images(folder):
    settings = dict(max_model_len=512, max_num_seqs=4)
    settings |= dict(mm_processor_kwargs=dict(size={"longest_edge": 512}))
    sizes = {f"{n} x 512 px": functools.partial(inputs.images, n) for n in (1, 3)}
    return Engine("HuggingFaceTB/SmolVLM-256M-Instruct", settings, {"Images": sizes}, True)


ENGINES = (unquantised, four_bit, experts, hybrids, lora, embeddings, reranking, whisper, images)
