"""What the host does around a pooling program, as sentence-transformers' modules would."""

from dataclasses import dataclass, field

from vllm_qaic.checkpoints.dense import Dense
from vllm_qaic.features.pooling import colbert
from vllm_qaic.features.pooling.prompts import Prompts


@dataclass(frozen=True)
class Modules:
    """What the host does to a text before the program, and to the program's output after it."""

    dense: tuple[Dense, ...] = ()
    normalises: bool = False
    # sentence-transformers cuts a vector to this width last, after any Normalize module.
    truncate_dim: int | None = None
    prompts: Prompts = field(default_factory=Prompts)
    late_interaction: colbert.Colbert | None = None
    # A name in one of the tables of similarity.py.
    similarity: str = "cosine"
    # The class name of a cross-encoder's activation.
    activation: str | None = None


@dataclass(frozen=True)
class Pooling:
    """How a planned engine pools."""

    # The task of its requests, and all that the model could have.
    task: str
    tasks: tuple[str, ...]
    method: str
    modules: Modules
    adds_prompt: bool
    # Whether the program leaves the method to the host.
    gives_every_token: bool
