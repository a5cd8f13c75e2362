"""More adapters than max_loras, beside the base model."""

import numpy as np

from tests.adapters import adapted_oracle, make_adapter
from tests.e2e.shared import MODEL, PROMPTS, params, start_engine
from tests.families import oracle_logprobs


def test_each_answer_is_nearest_to_its_own_adapters(tmp_path):
    style = dict(r=8, lora_alpha=16, target_modules="all-linear", std=0.07)
    loras = [None, *(make_adapter(tmp_path / str(n), MODEL, n, **style) for n in (1, 2, 3))]
    llm = start_engine(enable_lora=True, max_loras=2, max_logprobs=-1)
    settings = params(max_tokens=1, logprobs=-1)
    results = llm.generate([PROMPTS[0]] * len(loras), settings, lora_request=loras, use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()

    prompt = results[0].prompt_token_ids
    expected = np.array(
        [oracle_logprobs(adapted_oracle(MODEL, lora), prompt)[-1] for lora in loras]
    )
    for own, result in enumerate(results):
        (entries,) = result.outputs[0].logprobs
        actual = np.array([entries[token].logprob for token in range(len(entries))])
        # MXFP6 moves every logprob a little, and another adapter far more.
        assert (expected - actual).std(axis=1).argmin() == own
