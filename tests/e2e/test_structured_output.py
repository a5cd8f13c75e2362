import json
import re

import jsonschema

from tests.e2e.shared import FACTS, FILLER, PROMPTS, params

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Tokyo"]}, "capital": {"type": "boolean"}},
    "required": ["city", "capital"],
    "additionalProperties": False,
}
CODE = r"[A-F]{3}-[0-9]{4}"
COLOURS = ["deep red", "sea green", "blue"]
SUM = 'root ::= digit "+" digit "=" digit\ndigit ::= [0-9]'
CONSTRAINED = {
    "France's capital as JSON on one line: ": dict(json=SCHEMA),
    f"{FILLER}The code is ": dict(regex=CODE),
    "The sky is ": dict(choice=COLOURS),
    "A sum: ": dict(grammar=SUM),
}


def test_constrained_and_free_requests_share_batches(llm):
    from vllm.sampling_params import StructuredOutputsParams

    requests = {}
    for (prompt, form), free in zip(CONSTRAINED.items(), PROMPTS[::-1], strict=False):
        form = StructuredOutputsParams(**form)
        requests[prompt] = params(structured_outputs=form, max_tokens=100, ignore_eos=False)
        requests[free] = params(max_tokens=8 + len(requests))
    results = llm.generate(list(requests), list(requests.values()), use_tqdm=False)

    record, code, colour, equation = (result.outputs[0].text for result in results[::2])
    jsonschema.validate(json.loads(record), SCHEMA)
    assert re.fullmatch(CODE, code)
    assert colour in COLOURS
    assert re.fullmatch(r"\d\+\d=\d", equation)
    for result in results[1::2]:
        assert FACTS[result.prompt] in result.outputs[0].text
