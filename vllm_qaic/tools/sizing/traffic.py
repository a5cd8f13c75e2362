"""The requests that a deployment gets, and the share of them that one replica sees."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Arrival(NamedTuple):
    """One request, as the engine gets it."""

    time: float
    input_len: int
    output_len: int
    # An id for each `prefix_len` tokens from the prompt's start. Equal ids mean equal tokens.
    prefix: tuple[int, ...] = ()
    # How many of those ids came before the sample, and the tokens that have been cached since.
    earlier: tuple[int, int] = (0, 0)


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Requests of one size. With a rate they arrive at random, as a Poisson process."""

    # A model that pools has an output of 1.
    input_len: int
    output_len: int
    requests_per_s: float | None = None
    # So many of a prompt's first tokens are the same in this share of the requests.
    prefix_len: int = 0
    prefix_hit_rate: float = 1
    # A request's images, and the tokens that each adds to its prompt.
    images: int = 0
    image_tokens: int = 0
    # The texts of one request to a model that pools.
    texts: int = 1

    @property
    def prompt_len(self) -> int:
        """The tokens of a typical prompt, with those of its images."""
        return self.input_len + self.images * self.image_tokens

    @property
    def longest_prompt(self) -> int:
        """The most tokens that any prompt has."""
        return self.prompt_len

    @property
    def longest(self) -> int:
        """The most tokens that any prompt has together with its answer."""
        return self.prompt_len + self.output_len

    def peak_rate(self, percentile: float) -> float:
        """The rate that this share of the requests meet, at most, around their arrival."""
        return self.requests_per_s or 0

    def sample(self, count: int, replicas: float = 1) -> list[Arrival]:
        """About `count` requests of one replica, if each request goes to a replica at random."""
        random = np.random.default_rng(0)
        # Evenly spread quantiles, in a random order, make a short sample behave as a long one.
        quantiles = (np.arange(count) + 0.5) / count
        gaps = -np.log(random.permutation(quantiles))
        times = (gaps.cumsum() - gaps[0]) * replicas / (self.requests_per_s or 1)
        hits = (random.permutation(quantiles) < self.prefix_hit_rate) & bool(self.prefix_len)
        return [
            Arrival(time, self.prompt_len, self.output_len, (0,) * hit)
            for time, hit in zip(times.tolist(), hits.tolist(), strict=True)
        ]

    def backlog(self, count: int, replicas: float, prefill: float, decode: float) -> np.ndarray:
        """For each request of `sample`, the seconds of earlier work that the sample leaves out.

        A typical request takes so many seconds of a busy replica's time in each phase.
        """
        return np.zeros(1)
