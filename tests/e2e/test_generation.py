from tests.e2e.shared import CHUNK, ENGINE, FACTS, PROMPTS, SLOTS, complete, params


def test_each_prompt_gets_its_own_answer(llm):
    results = llm.generate(PROMPTS, params(), use_tqdm=False)
    assert len(results) > SLOTS and len(results[-1].prompt_token_ids) > CHUNK
    for result, (prompt, answer) in zip(results, FACTS.items(), strict=True):
        [output] = result.outputs
        assert result.prompt == prompt
        assert answer in output.text
        assert (len(output.token_ids), output.finish_reason) == (12, "length")


def test_a_chat_ends_by_itself(llm):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    [result] = llm.chat(chat, params(max_tokens=128, ignore_eos=False), use_tqdm=False)
    assert "Paris" in result.outputs[0].text
    assert result.outputs[0].finish_reason == "stop"


def test_generation_stops_at_the_end_of_the_context(llm):
    prompt = {"prompt_token_ids": [1000] * (ENGINE["max_model_len"] - 3)}
    [output] = complete(llm, [prompt])
    assert (len(output.token_ids), output.finish_reason) == (3, "length")
