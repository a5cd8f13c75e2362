import pytest
from vllm import EngineArgs

from tests.devices import CHUNK, SLOTS
from tests.engines import assert_logprobs_match, engine, generate
from tests.families import load_oracle, random_tokens
from vllm_qaic.errors import UnsupportedError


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


def test_speculation_is_refused(tiny):
    speculation = dict(method="ngram", num_speculative_tokens=2)
    with pytest.raises(UnsupportedError, match="recurrent state"):
        EngineArgs(tiny("qwen3.5"), speculative_config=speculation).create_engine_config()
