from types import SimpleNamespace

import pytest

from vllm_qaic.export.swap import swapped


class Layer(SimpleNamespace):
    def forward(self):
        return "stock"


def test_an_error_leaves_exactly_what_was_there():
    layer = Layer(width=None)
    with pytest.raises(KeyError), swapped(layer, forward=lambda: "ours", width=2):
        assert (layer.forward(), layer.width) == ("ours", 2)
        raise KeyError
    assert vars(layer) == {"width": None}


def test_a_missing_name_is_an_error_unless_it_may_be_missing():
    layer = Layer(width=1)
    with pytest.raises(AttributeError, match="depth"), swapped(layer, width=2, depth=3):
        pass
    assert vars(layer) == {"width": 1}
    with swapped(layer, missing_ok=True, width=2, depth=3):
        assert vars(layer) == {"width": 2}
