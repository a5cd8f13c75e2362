from tests.e2e.shared import PROMPTS, SLOTS, complete, tokens


def test_copies_of_a_prompt_agree_in_every_slot(llm):
    first, *others = tokens(complete(llm, PROMPTS[:1] * (2 * SLOTS + 1)))
    assert others == [first] * 2 * SLOTS


def test_order_and_company_change_no_answer(llm):
    alone = [tokens(complete(llm, [prompt]))[0] for prompt in PROMPTS]
    assert tokens(complete(llm, PROMPTS)) == alone
    assert tokens(complete(llm, PROMPTS[::-1])) == alone[::-1]


def test_a_seed_decides_the_sample(llm):
    first, again, other = (
        tokens(complete(llm, PROMPTS[:SLOTS], temperature=1, seed=seed)) for seed in (1, 1, 2)
    )
    assert first == again != other
