from types import SimpleNamespace

import pytest
import torch

sampler = pytest.importorskip(
    "vllm.v1.sample.rejection_sampler",
    reason="this vLLM has no rejection_sample to patch; tests/runtime covers the NumPy functions",
)

BONUS = 9


def sample(drafts, logits, temperatures, draft_probs=None, generators=None, **options):
    counts = [len(row) for row in drafts]
    metadata = SimpleNamespace(
        temperature=torch.tensor(temperatures),
        all_greedy=not any(temperatures),
        all_random=all(temperatures),
        generators=generators or {},
    )
    return sampler.rejection_sample(
        torch.tensor([token for row in drafts for token in row], dtype=torch.int32),
        counts,
        max(counts),
        torch.tensor(counts).cumsum(0),
        draft_probs,
        logits,
        torch.full((len(drafts), 1), BONUS),
        metadata,
        **options,
    )


def certain_of(*tokens):
    return torch.eye(10)[list(tokens)].log()


@pytest.mark.parametrize("temperatures", [[0.0] * 4, [1.0] * 4, [0.0, 1.0, 0.0, 1.0]])
def test_drafts_are_kept_up_to_the_first_miss(temperatures):
    tokens = sample([[1, 2], [3, 4, 5], [], [-1]], certain_of(1, 2, 3, 7, 5, 6), temperatures)
    assert tokens.tolist() == [
        [1, 2, BONUS, -1],
        [3, 7, -1, -1],
        [BONUS, -1, -1, -1],
        [6, -1, -1, -1],
    ]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(("mode", "expected"), [(True, [1, 2, 6, -1]), (False, [4, -1, -1, -1])])
def test_synthetic_rates_overrule_the_model(temperature, mode, expected):
    rates = torch.tensor([1.0, 1, 0]) if mode else None
    options = {"synthetic_mode": mode, "synthetic_conditional_rates": rates}
    assert sample([[1, 2, 3]], certain_of(4, 5, 6), [temperature], **options).tolist() == [expected]


@pytest.mark.parametrize("use_fp64_gumbel", [False, True])
@pytest.mark.parametrize("give_draft_probs", [False, True])
def test_tokens_follow_the_target(use_fp64_gumbel, give_draft_probs):
    torch.manual_seed(0)
    n = 4000
    target = torch.tensor([0.1, 0.2, 0.3, 0.4])
    proposal = torch.tensor([0.6, 0.2, 0.1, 0.1]).repeat(n, 1)
    tokens = sample(
        torch.multinomial(proposal, 1).tolist(),
        target.log().repeat(n, 1),
        [1.0] * n,
        proposal if give_draft_probs else None,
        use_fp64_gumbel=use_fp64_gumbel,
    )
    assert (tokens[:, 0].bincount() / n).tolist() == pytest.approx(target.tolist(), abs=0.03)


def test_seeded_request_ignores_its_neighbours():
    for seed in range(10):
        first, second = (torch.Generator().manual_seed(seed) for _ in range(2))
        alone = sample([[1, 2]], torch.zeros(2, 10), [1.0], generators={0: first})
        batch = sample([[3], [1, 2]], torch.zeros(3, 10), [1.0, 1.0], generators={1: second})
        assert alone[0].tolist() == batch[1].tolist()
