"""What one layer's attention computes, wherever its keys and values are kept."""

from typing import NamedTuple

import onnx_ir as ir

# The attributes that a body takes. The other fields choose the body, or the mask.
BODY_ATTRIBUTES = ("scale", "window", "cap")


class AttentionKind(NamedTuple):
    """The attributes of an attention marker."""

    scale: float
    # The length of its window, or 0 for none.
    window: int = 0
    # The soft cap of its scores, or 0 for none.
    cap: float = 0.0
    # The window starts at a multiple of its length, and does not slide.
    chunked: bool = False
    # Each head has one more score, with no value to add.
    sinks: bool = False
    # Each head lowers a score by its slope times the key's distance.
    alibi: bool = False
    # The values are a latent, and the keys only the RoPE part that follows it.
    latent: bool = False
    # The values have another width than the keys.
    uneven: bool = False
    # It reads the caches that an earlier layer has written, and writes none.
    shared: bool = False
    # A token also sees as many later ones as the input `lookahead` says.
    looks_ahead: bool = False

    @classmethod
    def of(cls, marker: ir.Node) -> "AttentionKind":
        """Read a marker's attributes."""
        types = cls.__annotations__
        return cls(*(types[name](marker.attributes[name].value) for name in cls._fields))

    def attributes(self) -> dict[str, int | float]:
        """The attributes for a marker. ONNX has no booleans."""
        return {n: int(v) if isinstance(v, bool) else v for n, v in self._asdict().items()}

    @property
    def body_name(self) -> str:
        """The same for two kinds that one body can serve."""
        words = [n for n in ("sinks", "latent", "uneven", "alibi", "shared") if getattr(self, n)]
        return "_".join(["capped", *words] if self.cap else words)
