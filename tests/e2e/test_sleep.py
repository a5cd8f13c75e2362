"""The same tokens after a sleep of either level."""

from tests.e2e.shared import PROMPTS, complete, tokens


def test_waking_gives_the_same_model(llm):
    before = tokens(complete(llm, PROMPTS))
    for level in (1, 2):
        llm.sleep(level)
        assert llm.llm_engine.is_sleeping()
        llm.wake_up()
        assert tokens(complete(llm, PROMPTS)) == before
