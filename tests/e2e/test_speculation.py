"""N-gram speculation on a text that is quoted."""

from tests.e2e.shared import FACTS, FILLER, PROMPTS, complete, start_engine
from tests.engines import counter


def test_drafts_are_accepted_and_answers_stay_right():
    speculation = dict(method="ngram", num_speculative_tokens=4)
    llm = start_engine(speculative_config=speculation, disable_log_stats=False)
    *facts, quote = complete(llm, [*PROMPTS, f"{FILLER}The river"], max_tokens=24)
    for output, word in zip(facts, FACTS.values(), strict=True):
        assert word in output.text
    assert quote.text in FILLER
    assert counter(llm, "spec_decode_num_accepted_tokens") >= 12
    llm.llm_engine.engine_core.shutdown()
