from types import SimpleNamespace
from unittest import mock

import pytest
import vllm
from vllm import SamplingParams

from vllm_qaic import compat
from vllm_qaic.runtime.batching.request import RequestTable


@pytest.mark.parametrize(
    ("version", "warnings"),
    [("0.28.0", 0), (compat.NEWEST_TESTED + ".1+cpu", 0), ("0.100.0rc1", 1), ("dev", 1)],
)
def test_an_untested_release_gets_one_warning(monkeypatch, version, warnings):
    monkeypatch.setattr(vllm, "__version__", version)
    compat.warn_if_untested.cache_clear()
    with mock.patch.object(compat.logger, "warning") as warning:
        compat.warn_if_untested()
        compat.warn_if_untested()
    assert warning.call_count == warnings


def step(new=(), cached=(), **more):
    rows = len(cached)
    return SimpleNamespace(
        finished_req_ids=(),
        preempted_req_ids=(),
        scheduled_new_reqs=new,
        scheduled_cached_reqs=SimpleNamespace(
            req_ids=cached, num_computed_tokens=[0] * rows, new_block_ids=[None] * rows, **more
        ),
    )


def new_request(prefill_token_ids):
    return SimpleNamespace(
        req_id="a",
        mm_features=[],
        prompt_embeds=None,
        prompt_token_ids=[1, 2],
        prefill_token_ids=prefill_token_ids,
        sampling_params=SamplingParams(),
        num_computed_tokens=0,
        block_ids=([1],),
    )


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (step(new=[new_request([1, 2, 3])]), [1, 2, 3]),
        (step(cached=["a"], all_token_ids={"a": [1, 2, 3]}, resumed_req_ids={"a"}), [1, 2, 3]),
        (step(cached=["a"], all_token_ids={"a": [1, 2, 3]}, resumed_req_ids=()), [1, 2, 3, 4]),
    ],
    ids=["resumed as new", "resumed as cached", "only sat out a step"],
)
def test_a_resumed_request_takes_the_schedulers_tokens(later, expected):
    table = RequestTable()
    table.follow(step(new=[new_request(None)]), None)
    table["a"].sampling.output_token_ids += [3, 4]
    table.follow(later, None)
    for request_id, token_ids in compat.resumed_token_ids(later).items():
        table[request_id].resume_from(token_ids)
    assert table["a"].tokens(0, 9) == expected
