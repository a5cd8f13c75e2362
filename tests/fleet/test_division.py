"""Dividing chips among models, and `plan` for a file of them."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.published import EMBEDDERS
from vllm_qaic.tools.residents.division import Host, Tenant, divide

GIB = 2**30


def tenant(alias, gib, generates=False, group=None, counts=(1, 2, 4, 8), **placed):
    def size(count):
        return int(gib * GIB / count)

    return Tenant(alias, alias if group is None else group, generates, counts, size, **placed)


def card(chips):
    return Host(dict.fromkeys(range(chips), 28 * GIB), 16)


@pytest.mark.parametrize(
    ("chat", "chips", "expected"),
    [
        (9, 4, [((0, 1), 16), ((2,), 16), ((3,), 16)]),
        (1, 4, [((0,), 16), ((1,), 16), ((2,), 16)]),
        (80, 4, [((0, 1, 2, 3), 12), ((0,), 4), ((1,), 4)]),
        (9, 1, [((0,), 10), ((0,), 3), ((0,), 3)]),
    ],
)
def test_a_rag_service(chat, chips, expected):
    tenants = [tenant("chat", chat, True), tenant("embed", 0.7), tenant("rerank", 0.5)]
    assert [share[:2] for share in divide(tenants, card(chips)).values()] == expected


@given(
    st.lists(
        st.tuples(st.integers(1, 60), st.booleans(), st.booleans(), st.sampled_from([0, 0, 4, 9])),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from([1, 3, 4, 8]),
)
def test_no_chip_is_overfull_whichever_model_is_switched_in(models, chips):
    tenants = [
        tenant(str(n), gib, generates, None if is_resident else "", cores=cores)
        for n, (gib, generates, is_resident, cores) in enumerate(models)
    ]
    if (shares := divide(tenants, card(chips))) is None:
        assert chips < 8 or len(tenants) > 2
        return
    resident = [shares[own.alias] for own in tenants if own.group]
    switched = [[shares[own.alias]] for own in tenants if not own.group] or [[]]
    for chip, extra in itertools.product(range(chips), switched):
        there = [own for own in resident + extra if chip in own.chips]
        assert sum(own.cores for own in there) <= 16 and sum(own.size for own in there) <= 28 * GIB
    assert all(shares[t.alias].cores == (t.cores or shares[t.alias].cores) > 0 for t in tenants)


@pytest.fixture
def rag(qwen, tmp_path):
    EMBEDDERS["bge-large"][0].save_pretrained(tmp_path / "bge")

    def write(embed=None, **chat):
        models = dict(chat=dict(model=str(qwen), **chat), embed=dict(model="bge", **embed or {}))
        (tmp_path / "rag.json").write_text(json.dumps(dict(resident=[*models], models=models)))
        return tmp_path / "rag.json"

    return write


def test_what_the_file_places_stays(plan, rag):
    placed = dict(device_group=[1], override_qaic_config=dict(num_cores=5))
    models = plan(rag(dict(additional_config=placed), tensor_parallel_size=4))["models"]
    found = [(own["chips"], own["cores"]) for own in models.values()]
    assert found == [([0, 1, 2, 3], 11), ([1], 5)]


def test_a_tensor_parallel_size_of_one_places_a_model_too(plan, rag):
    chips = [
        plan(rag(**own))["models"]["chat"]["chips"] for own in ({}, dict(tensor_parallel_size=1))
    ]
    assert chips == [[0, 1], [0]]


def test_a_paged_model_is_told_what_pool_would_fit(command, plan, rag):
    paged = dict(override_qaic_config=dict(paged_kv=True))
    sizes = dict(max_model_len=8192, max_num_seqs=64, additional_config=paged)
    size = re.search(r"kv_cache_memory_bytes: (\d+)", command("plan", rag(**sizes)).out)[1]
    assert plan(rag(**sizes, kv_cache_memory_bytes=int(size)), "--card=pro")["fits"]


def test_a_refusal_names_what_fits(command, plan, rag):
    sizes = dict(max_model_len=8192, max_num_seqs=16)
    refused = command("plan", rag(**sizes))
    assert refused.code == 1 and "on 2 chips" in refused.out
    for key, value in dict(max_num_seqs=8, max_model_len=4096, quantization="mxfp6").items():
        assert f"if chat had {key}: {value}" in refused.out
        assert plan(rag(**sizes | {key: value}), "--card=pro")["fits"]
    assert "--input-len is for one model" in command("plan", rag(), "--input-len=5").err
