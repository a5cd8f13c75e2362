"""The kinds of engine that a patch can name as its users."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@dataclass(frozen=True)
class Engines:
    """A kind of engine. `includes` takes a planned config, and whether it is a server's."""

    description: str
    includes: Callable[["VllmConfig", bool], object]

    def served(self) -> "Engines":
        """Those of these engines that a server or an AsyncLLM drives."""
        return Engines(
            f"{self.description}, in a server",
            lambda config, is_served: is_served and self.includes(config, is_served),
        )


def engines_with(description: str, test: Callable[["VllmConfig"], object]) -> Engines:
    """The engines whose config passes `test`, in a server or not."""
    return Engines(description, lambda config, _: test(config))


ALL = engines_with("every engine", lambda config: True)
SERVERS = Engines("servers", lambda _, is_served: is_served)
SCRIPTS = Engines("`LLM`", lambda _, is_served: not is_served)
GENERATION = engines_with("generation", lambda config: config.model_config.runner_type != "pooling")
POOLING = engines_with("pooling", lambda config: config.model_config.runner_type == "pooling")
SPEECH = engines_with("speech", lambda config: config.model_config.is_encoder_decoder)
LORA = engines_with("LoRA", lambda config: config.lora_config)
MEDIA = engines_with("images, video or speech", lambda config: config.qaic_media)
GRAMMARS = engines_with(
    "generation with a tokenizer",
    lambda config: (
        GENERATION.includes(config, False) and not config.model_config.skip_tokenizer_init
    ),
)
