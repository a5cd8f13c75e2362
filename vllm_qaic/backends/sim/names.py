"""The names in a simulator program."""

import numpy as np

DOMAIN = "vllm_qaic.sim"
# Each Linear operator, by the element in which it holds its weights.
LINEARS = {
    np.uint8: "LinearMxfp6",
    np.int32: "LinearFourBit",
    np.uint16: "LinearFloat16",
    np.float32: "LinearFloat32",
}
# Each attention operator, by the element of its cache.
ATTENTIONS = {np.float32: "AttentionFloat32", np.uint16: "AttentionMxint8"}
# In the graph's metadata. A program without it is of version 1.
VERSION_KEY = "kernels_version"
VERSION = 2
