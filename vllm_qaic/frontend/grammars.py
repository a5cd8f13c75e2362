"""Refuse a grammar or schema that no text can complete, such as `root ::= "a" root`.

The check reads xgrammar's normal form, in which a rule is a choice of flat sequences. What it
cannot read it lets through: a dead end is still caught when generation reaches it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from vllm.exceptions import VLLMValidationError

if TYPE_CHECKING:
    from vllm.sampling_params import StructuredOutputsParams

_RULE = re.compile(r"^(\S+) ::= \((.*)\)$", re.MULTILINE)
_TERMINAL = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]')
# A reference to a rule, and the least number of times that it repeats.
_REFERENCE = re.compile(r"([\w.-]+)(?:\{(\d+), -?\d+\})?")


def check_schema(structured: "StructuredOutputsParams") -> None:
    """Refuse a JSON schema or a structural tag that refers to itself with no way out."""
    import xgrammar

    for given, parse in (
        (structured.json, xgrammar.Grammar.from_json_schema),
        (structured.structural_tag, xgrammar.Grammar.from_structural_tag),
    ):
        text = given if isinstance(given, str) else json.dumps(given, default=str)
        if "$ref" in text or "::=" in text:
            _check(parse, text)


def check_grammar(structured: "StructuredOutputsParams") -> None:
    """Refuse an EBNF grammar that never ends. Call this once vLLM has converted any Lark."""
    import xgrammar

    if structured.grammar:
        _check(xgrammar.Grammar.from_ebnf, structured.grammar)


def _check(parse: Callable[[str], object], text: str) -> None:
    try:
        normal_form = str(parse(text))
    except (RuntimeError, ValueError, TypeError) as error:
        # Any other failure is left to vLLM, which may have a back end that reads this text.
        if "Circular $ref" in str(error):
            _refuse()
        return
    if "root" in _endless_rules(normal_form):
        _refuse()


def _endless_rules(normal_form: str) -> set[str]:
    """The rules that never end. A rule can end if one alternative needs only rules that can."""
    bodies = dict(_RULE.findall(normal_form))
    needed_by = defaultdict(list)
    ending = []
    for name, body in bodies.items():
        without_lookahead = _TERMINAL.sub(" ", body).partition("(=")[0]
        for alternative in without_lookahead.split("|"):
            references = _REFERENCE.findall(alternative)
            needs = {rule for rule, least in references if least != "0" and rule in bodies}
            for rule in needs:
                needed_by[rule].append((name, needs))
            if not needs:
                ending.append(name)
    endless = set(bodies)
    while ending:
        endless.discard(rule := ending.pop())
        for name, needs in needed_by.pop(rule, ()):
            needs.remove(rule)
            if not needs:
                ending.append(name)
    return endless


def _refuse() -> NoReturn:
    raise VLLMValidationError(
        "No text can complete the grammar or schema in structured_outputs (or in response_format "
        "or tools): it refers to itself with no way out.",
        parameter="structured_outputs",
    )
