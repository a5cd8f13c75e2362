"""The stand-in can simulate a card on which an assumption about retained state is false."""

import numpy as np
import pytest

from tests.stand_in.harness import CACHE, SPLIT, Client, build

ZEROS, PAIR = np.zeros((3, 4), np.float32), np.float32([[5, 6]])


def start(sdk, chips=1):
    assert build(sdk, CACHE, SPLIT, chips=chips) == ""
    client = Client(sdk, chips)
    client.add(0, cache=ZEROS)
    return client


@pytest.mark.parametrize(
    ("retains", "chips", "total"),
    [("always", 2, 3), ("one chip", 1, 3), ("one chip", 2, 2), ("never", 1, 2)],
)
def test_state_is_lost_in_silence(sdk, retains, chips, total):
    sdk.configure(retains=retains)
    client = start(sdk, chips)
    client.add(1)
    assert (client.add(2) == total).all()


@pytest.mark.parametrize(
    ("slices", "ctx_start", "places"),
    [
        ("work", 2, [[1, 2], [1, 3]]),
        ("misplaced", 0, [[1, 1], [1, 2]]),
        ("misplaced", 2, [[1, 0], [1, 3]]),
        ("wrong slot", 2, [[2, 2], [2, 3]]),
        ("uploads to slot 0", 2, [[0, 2], [0, 3]]),
        ("only at 0", 0, [[1, 0], [1, 1]]),
        ("start ignored", 2, [[1, 0], [1, 1]]),
    ],
)
def test_where_a_slice_lands(sdk, slices, ctx_start, places):
    sdk.configure(slices=slices, log_runs=True)
    client = start(sdk)
    assert client.slice("cache", PAIR, slot=1, start=ctx_start) == "QS_SUCCESS"
    assert np.argwhere(client.add(0)).tolist() == places
    assert [event["ctx_starts"] for event in sdk.events()[2:]] == [[], [ctx_start]]


@pytest.mark.parametrize(("slices", "ctx_start"), [("refused", 0), ("only at 0", 1)])
def test_a_slice_is_refused(sdk, slices, ctx_start):
    sdk.configure(slices=slices)
    client = start(sdk)
    assert client.slice("cache", PAIR, start=ctx_start) == "QS_UNSUPPORTED"
    assert not client.add(0).any()


def test_noise_follows_the_slot_and_not_the_row(sdk):
    sdk.configure(slot_noise=0.01)
    client = start(sdk)
    logits = client.add(0)
    assert 0 < np.abs(logits).max() <= 0.01 and (logits[0] != logits[1]).all()
    assert (client.add(0, slots=(2, 1, 0)) == logits[::-1]).all()


def test_a_misspelt_choice_is_refused(sdk):
    with pytest.raises(ValueError, match="not among"):
        sdk.configure(slices="broken")
