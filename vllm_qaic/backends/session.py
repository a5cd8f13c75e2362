"""onnxruntime sessions, as the back ends on the host want them."""

from pathlib import Path

import onnxruntime

from vllm_qaic.backends.memory import usable_cores

_ERRORS_ONLY = 3


def open_session(graph: Path | bytes, threads: int | None) -> onnxruntime.InferenceSession:
    """Load a graph on the CPU as it is, with no optimisation.

    Call this in the worker: a session's threads do not survive a fork.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = _ERRORS_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Threads spin between the nodes of a run, and leave the cores to the engine between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
