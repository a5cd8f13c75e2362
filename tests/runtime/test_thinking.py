"""The thinking budget forces a token when vLLM's does, and never after the parser's end."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser

from tests.engines import engine, generate
from tests.families import make_checkpoint
from vllm_qaic.compat import import_if_present
from vllm_qaic.runtime.sampling.reasoning_ends import ReasoningEnds
from vllm_qaic.runtime.sampling.thinking import ThinkingBudget

OLDER = import_if_present("vllm.v1.sample.thinking_budget_state")
PLAIN = st.lists(st.integers(0, 2), max_size=6)
DIGITS = SimpleNamespace(decode=lambda ids, **_: "".join(map(str, ids)))
THINK = ("<think>", "</think>")
# For each parser: the tokens that its models have, of which the first two are around reasoning,
# and the text that opens a tool call.
CALLS = {
    "qwen3": ((*THINK, "<tool_call>", "</tool_call>"), "<tool_call>"),
    "nemotron_v3": ((*THINK, "<tool_call>", "</tool_call>"), "<tool_call>"),
    "glm47": ((*THINK, "<tool_call>", "</tool_call>"), "<tool_call>"),
    "seed_oss": (("<seed:think>", "</seed:think>", "<seed:tool_call>"), "<seed:tool_call>"),
    "minimax_m2": ((*THINK, "<minimax:tool_call>"), "<minimax:tool_call>"),
    "kimi_k2": ((*THINK, "<|tool_calls_section_begin|>"), "<|tool_calls_section_begin|>"),
    "gemma4": (("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"), "<|tool_call>"),
    "deepseek_v4": ((*THINK, "\uff5cDSML\uff5c"), "<\uff5cDSML\uff5ctool_calls>"),
}


def markers(start, forced, natural=None):
    return SimpleNamespace(
        reasoning_start_token_ids=start,
        reasoning_end_token_ids=forced,
        natural_reasoning_end_token_ids=natural or forced,
    )


def older_budget(config, budget, prompt, output):
    from vllm.v1.sample.logits_processor import BatchUpdate

    state = OLDER.ThinkingBudgetStateHolder(config, 1, 0, torch.device("cpu"), False)
    added = (0, SamplingParams(thinking_token_budget=budget), prompt, output)
    state.sync_batch(BatchUpdate(batch_size=1, removed=[], added=[added], moved=[]))

    def apply(logits):
        state.update_state([output], None)
        state.apply_to_logits(logits, False, None)

    return apply


def newer_budget(config, budget, prompt, output):
    from vllm.v1.worker.cpu.sampler import CPUThinkingBudgetState

    requests = SimpleNamespace(max_num_reqs=1, device="cpu")
    state = CPUThinkingBudgetState(requests, config)
    state.add_request(0, SamplingParams(thinking_token_budget=budget))
    row = np.zeros(1, int)
    batch = SimpleNamespace(
        idx_mapping_np=row, expanded_idx_mapping=row, expanded_local_pos=row, input_ids=row
    )

    def apply(logits):
        requests.all_token_ids = np.array([[*prompt, *output]])
        requests.total_len = [len(prompt) + len(output)]
        state.apply(logits, batch)

    return apply


@settings(max_examples=200)
@given(
    start=st.sampled_from([[3], [3, 4]]),
    end=st.sampled_from([[5], [5, 6, 7]]),
    budget=st.integers(0, 6),
    words=st.tuples(PLAIN, PLAIN, PLAIN),
    in_prompt=st.booleans(),
    ends_itself=st.booleans(),
)
def test_forced_tokens_are_vllms(start, end, budget, words, in_prompt, ends_itself):
    before, thought, after = words
    if OLDER:
        # After a start of several tokens in the prompt, it allows that many more, less one.
        assume(len(start) == 1 or not in_prompt)
        # It forces the whole end after a part of it.
        written = len(thought) + in_prompt * len(after)
        assume(not (ends_itself and written < budget < written + len(end)))
    prompt = [0, *before, *start, *thought] if in_prompt else [0]
    wanted = after if in_prompt else [*before, *start, *thought]
    wanted = [*wanted, *(end if ends_itself else []), *[1] * 12]
    config, output = markers(start, end), []
    oracle = (older_budget if OLDER else newer_budget)(config, budget, prompt, output)
    rule = ThinkingBudget(budget, ReasoningEnds(config, DIGITS, None), prompt)
    for token in wanted:
        row = np.eye(8, dtype=np.float32)[token]
        oracle(expected := torch.tensor(row)[None])
        rule.apply(row, output)
        assert row.argmax() == expected.argmax()
        output.append(int(row.argmax()))


def tokenizer_with(folder, tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def reply(tokenizer, parser, prompt, wanted, budget, forced=None):
    """What a model that wants to write this text gets to write."""
    start, end = (parser.reasoning_start_str, parser.reasoning_end_str)
    config = markers(*map(tokenizer.encode, (start, forced or end, end)))
    ends = ReasoningEnds(config, tokenizer, parser)
    rule, output = ThinkingBudget(budget, ends, tokenizer.encode(prompt)), []
    for token in tokenizer.encode(wanted):
        row = np.zeros(len(tokenizer), np.float32)
        row[token] = 1
        rule.apply(row, output)
        output.append(int(row.argmax()))
    return tokenizer.decode(output)


def reasoning_of(parser, text):
    return parser.extract_reasoning(text, ChatCompletionRequest(messages=[]))[0]


@pytest.mark.parametrize("name", CALLS)
def test_a_tool_call_ends_reasoning(name, byte_tokenizer):
    tokens, call = CALLS[name]
    start, end = tokens[:2]
    tokenizer = tokenizer_with(byte_tokenizer, tokens)
    parser = ReasoningParserManager.get_reasoning_parser(name)(tokenizer)
    straight = f"{start}abc{call}get_weather"
    assert reasoning_of(parser, straight) == "abc"
    for wanted in (straight, f"{start}a{end}{call}say {start} is a marker"):
        assert reply(tokenizer, parser, "Hi", wanted, 4) == wanted
    # A call in an earlier turn neither leaves reasoning open, nor lifts the budget.
    assert reply(tokenizer, parser, straight, "It is sunny.", 4) == "It is sunny."
    cut = reply(tokenizer, parser, straight, f"{start}abcdefgh", 4)
    assert reasoning_of(parser, cut) == "abcd"


def test_an_end_that_shares_a_token_with_the_text_before_it(byte_tokenizer):
    tokenizer = tokenizer_with(byte_tokenizer, ["</", "Ġ</", ".</", "think"])
    parser = ReasoningParserManager.get_reasoning_parser("olmo3")(tokenizer)
    wanted = "ab.</think>The answer."
    for budget in (3, 4, 8):
        assert reply(tokenizer, parser, "<think>", wanted, budget) == wanted
    assert reasoning_of(parser, reply(tokenizer, parser, "<think>", wanted, 1)) == "a"


def test_an_end_that_only_a_parsers_code_knows(byte_tokenizer):
    class Parser(DeepSeekR1ReasoningParser):
        def is_reasoning_end(self, input_ids):
            return self.vocab["!"] in input_ids

    tokenizer = tokenizer_with(byte_tokenizer, THINK)
    assert reply(tokenizer, Parser(tokenizer), "<think>", "a!bcdefg", 4) == "a!bcdefg"
    assert reply(tokenizer, Parser(tokenizer), "<think>", "abcdefg", 4) == "abcd</think>fg"


def test_a_marker_that_is_begun_and_dropped_gains_one_token(byte_tokenizer):
    tokenizer = tokenizer_with(byte_tokenizer, CALLS["deepseek_v4"][0])
    parser = ReasoningParserManager.get_reasoning_parser("deepseek_v4")(tokenizer)
    assert reply(tokenizer, parser, "<think>", "a<<<<<", 2) == "a<<</think><<"


def test_all_of_a_phrase_around_the_end_is_forced(byte_tokenizer):
    tokenizer = tokenizer_with(byte_tokenizer, THINK)
    parser, phrase = DeepSeekR1ReasoningParser(tokenizer), "So.</think>\n\n"
    assert reply(tokenizer, parser, "<think>", "x" * 10, 2, phrase) == f"xx{phrase}xx"


def test_an_engine_asks_its_parser(tmp_path, byte_tokenizer):
    tokenizer = tokenizer_with(byte_tokenizer, CALLS["qwen3"][0])
    model = make_checkpoint(tmp_path, "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    prompts = [tokenizer.encode(f"Hi<think>a{last}") for last in ("<tool_call>", "b")]
    letters = dict(allowed_token_ids=tokenizer.encode("xyz"), max_tokens=6)
    with engine(model, skip_tokenizer_init=False, reasoning_parser="qwen3") as llm:
        free = generate(llm, prompts, **letters)
        call, thought = generate(llm, prompts, thinking_token_budget=4, **letters)
    assert call.outputs[0].token_ids == free[0].outputs[0].token_ids
    expected = [*free[1].outputs[0].token_ids[:2], *tokenizer.encode("</think>")]
    assert thought.outputs[0].token_ids[:3] == expected
