import pytest

from tests.devices import CHUNK, SLOTS
from tests.engines import assert_logprobs_match, counter, engine, generate
from tests.families import load_oracle, random_tokens


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3.5", "sim"), ("qwen3.5", "card"), ("nemotron-h", "reference"), ("mamba", "sim")],
)
def test_cached_prefixes_bring_their_recurrent_state(family, name, tiny, sdk):
    sdk.configure(exact_state=True)
    oracle = load_oracle(tiny(family))

    def run(prompts, tokens=3):
        results = generate(llm, prompts, max_tokens=tokens, logprobs=-1)
        for result in results:
            assert_logprobs_match(result, oracle)
        return results

    with engine(tiny(family), sdk.environ | {"VLLM_QAIC_BACKEND": name}) as llm:
        text = random_tokens(2 * CHUNK - 2)
        # The second block ends among the generated tokens.
        text += run([text], 8)[0].outputs[0].token_ids
        run([random_tokens(5, seed) for seed in range(SLOTS)])
        lengths = (CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 2 * CHUNK + 3)
        results = run([[*text[:length], 7] for length in lengths])
        assert [r.num_cached_tokens for r in results] == [n // CHUNK * CHUNK for n in lengths]
        # These arrive together, so one computes the prefix that the others hit.
        run([[*random_tokens(CHUNK + 4, seed=9), last] for last in range(3, 6)])


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron-h"])
def test_a_rejected_draft_leaves_the_recurrent_state_alone(family, tiny):
    settings = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_max=1)
    # With few tokens to choose from, the lookups find something.
    few = dict(allowed_token_ids=[10, 11, 12], temperature=2, seed=0, logprobs=5)
    prompts = [[10, 11, 12, *random_tokens(length)] for length in (1, CHUNK - 4, CHUNK + 2)]
    with engine(tiny(family), speculative_config=settings, disable_log_stats=False) as llm:
        results = generate(llm, prompts, max_tokens=30, **few)
        # These hit blocks that were completed among drafts.
        longer = [[*r.prompt_token_ids, *r.outputs[0].token_ids] for r in results]
        results += generate(llm, longer, max_tokens=4, **few)
        for result in results:
            assert_logprobs_match(result, load_oracle(tiny(family)))
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert 5 < accepted < counter(llm, "spec_decode_num_draft_tokens")
