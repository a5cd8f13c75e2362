"""What every supported vLLM must pass. To add a case, use `llm`, or `engine(model, ...)`."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.engines import engine
from tests.families import load_oracle


@pytest.fixture(scope="session")
def model(tiny):
    return tiny("llama")


@pytest.fixture(scope="session")
def oracle(model):
    return load_oracle(model)


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    """The folder of a tokenizer with a token for each byte, so that nothing is downloaded."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("tokenizer")
    special = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def llm(model, byte_tokenizer):
    """Its blocks hold two full requests, so more than that are preempted."""
    arguments = dict(skip_tokenizer_init=False, num_gpu_blocks_override=9, disable_log_stats=False)
    with engine(model, tokenizer=byte_tokenizer, **arguments) as llm:
        yield llm
