"""The bodies of the ONNX functions that the graph calls.

Users' `node_precision_info` and partition files name the values and nodes of these bodies. So the
variables here keep their names, and the statements their order.
"""
