"""llguidance at a dead end."""

import pytest
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import engine
from tests.server.models import make_chat_model


@pytest.mark.parametrize(("text", "reason"), [("ab", "stop"), ("a\x04b", "error")])
def test_a_text_is_complete_only_if_it_fits(text, reason, tmp_path):
    model = make_chat_model(tmp_path)
    # The tokenizer has no token for this byte.
    assert not AutoTokenizer.from_pretrained(model).encode("\x04")
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=[text]))
    backend = dict(backend="guidance")
    with engine(model, skip_tokenizer_init=False, structured_outputs_config=backend) as llm:
        (result,) = llm.generate("Hi", params, use_tqdm=False)
    assert result.outputs[0].finish_reason == reason
