"""A 16-bit checkpoint gives the card an all-fp16 graph, whose overflows must still be found."""

import numpy as np
import pytest
import torch
import yaml

from tests.backends.test_reference import TOKENS, fp16
from tests.devices import card, decode_logprobs, open_device
from tests.families import load_oracle, make_checkpoint, oracle_logprobs
from vllm_qaic.cli import main
from vllm_qaic.errors import DeviceError


@pytest.mark.parametrize("finder", ["reference_fp16", "eval"])
def test_the_list_cures_an_all_fp16_graph_in_fp16(
    finder, tmp_path, store, sdk, quick_compiler, byte_tokenizer, monkeypatch
):
    lm = load_oracle(make_checkpoint(tmp_path / "plain", num_hidden_layers=2)).requires_grad_(False)
    lm.model.layers[0].mlp.down_proj.weight *= 3e4
    lm.to(torch.bfloat16).save_pretrained(model := str(tmp_path / "model"))
    listing = tmp_path / "nodes.yaml"
    if finder == "eval":
        monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        (tmp_path / "text.txt").write_text("A few words for the model to read. " * 4)
        flags = ["--tokenizer", byte_tokenizer, "--max-model-len", "64", "--tokens=60"]
        main(
            [
                "eval",
                model,
                *flags,
                f"--text={tmp_path}/text.txt",
                f"--write-node-precision-info={listing}",
            ]
        )
    else:
        device = open_device(model, store, backend=fp16())
        decode_logprobs(device, 0, TOKENS, 17)
        device.close()
        listing.write_text(yaml.safe_dump({"FP32NodeInstanceNames": device.overflows}))
    sdk.configure(fp16=True)
    with pytest.raises(DeviceError, match="overflows fp16"):
        open_device(model, store, backend=card(sdk))
    cured = open_device(model, store, backend=card(sdk, node_precision_info=listing))
    expected = oracle_logprobs(load_oracle(model), TOKENS)[16:]
    np.testing.assert_allclose(decode_logprobs(cured, 0, TOKENS, 17), expected, atol=0.1)
    cured.close()
