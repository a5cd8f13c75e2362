from types import SimpleNamespace

import pytest

from vllm_qaic.features.spec_decode.back_off import BackOff
from vllm_qaic.features.spec_decode.costs import ShapeCosts
from vllm_qaic.graph.shape import Shape

DRAFTS = 3
TARGET = {Shape(1, 1): 1.0, Shape(1, DRAFTS + 1, DRAFTS + 1): 1.2, Shape(1, 128): 3.0}
HEAD = {Shape(1, 1): 0.1, Shape(1, 128): 0.3}


class Zeros:
    """A request whose every token is 0."""

    sampling = SimpleNamespace(temperature=0)
    max_len = 10**6

    def __init__(self, name):
        self.id, self.length = name, 1

    def __len__(self):
        return self.length

    def tokens(self, start, stop):
        return [0] * (min(stop, self.length) - start)


def simulate(back_off, request, steps, is_right):
    """The tokens a second of so many steps. Plain decoding makes 1."""
    before, seconds = len(request), 0
    for _ in range(steps):
        (count,) = back_off.choose([request], [DRAFTS], [0])
        back_off.note(request, [0 if is_right else 1] * count)
        request.length += 1 + count * is_right
        seconds += 1.2 + 0.1 * count if count else 1
    return (len(request) - before) / seconds


@pytest.fixture
def back_off():
    return BackOff(ShapeCosts(TARGET), ShapeCosts(HEAD), slots=1)


def test_right_drafts_are_all_made(back_off):
    assert simulate(back_off, Zeros("a"), 100, is_right=True) == pytest.approx(4 / 1.5, rel=0.01)


def test_wrong_drafts_cost_little_and_resume_once_they_are_right(back_off):
    request = Zeros("a")
    assert 0.97 < simulate(back_off, request, 1000, is_right=False) < 1
    simulate(back_off, request, 500, is_right=True)
    assert simulate(back_off, request, 100, is_right=True) > 2.5
