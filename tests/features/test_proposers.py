from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_qaic.features.spec_decode.ngram import NgramProposer
from vllm_qaic.features.spec_decode.suffix import SuffixProposer


class Text:
    def __init__(self, name, prompt, output=()):
        self.id, self.prompt, self._all = name, list(prompt), [*prompt, *output]

    def __len__(self):
        return len(self._all)

    def tokens(self, start, stop):
        return self._all[start:stop]


def by_search(tokens, shortest, longest, count):
    for length in range(min(longest, len(tokens)), shortest - 1, -1):
        for end in range(length, len(tokens)):
            if tokens[end - length : end] == tokens[-length:]:
                return tokens[end : end + count]
    return []


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 3), st.integers(0, 3))
def test_ngram_equals_a_plain_search_at_every_step(tokens, shortest, more):
    proposer = NgramProposer(shortest, shortest + more)
    for known in (tokens[:stop] for stop in range(1, len(tokens) + 1)):
        expected = by_search(known, shortest, shortest + more, 4)
        assert proposer.propose([Text("a", known)], [4]) == [expected]


def guess_after(answers, tail, kept=10, factor=1.0, least_chance=0.1):
    proposer = SuffixProposer(24, kept, factor, least_chance)
    for answer in answers:
        proposer.propose([Text("old", [99], answer)], [4])
        proposer.forget("old")
    return proposer.propose([Text("new", tail)], [4])[0]


def test_suffix_follows_the_commonest_earlier_answer_as_far_as_the_match_is_long():
    answers = [[1, 2, 3, 7, 7, 7, 7], [1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5, 6, 8]]
    assert guess_after(answers, [1, 2, 3]) == [4, 5, 6]
    assert guess_after(answers, [9, 3], factor=2) == [4, 5]
    assert guess_after(answers, [1, 2, 3], least_chance=0.7) == []
    assert guess_after(answers, [4, 5, 6, 8]) == []


def test_suffix_keeps_no_prompt_and_a_bounded_number_of_answers():
    assert guess_after([[1, 2]], [99]) == guess_after([[1, 2]], [1], kept=0) == []
    answers = [[1, 2], [3, 4], [5, 6]]
    assert [guess_after(answers, [first], kept=2) for first in (1, 3, 5)] == [[], [4], [6]]
