"""Carry a step's workload to the server, where the metrics are.

Only one field of a runner's output gets there as it is: that for the padding of CUDA graphs.
"""

from vllm.compilation.cuda_graph import CUDAGraphStat

from vllm_qaic.cost.padding import Workload


def pack(work: Workload) -> CUDAGraphStat:
    """Encode a workload as vLLM's CUDA graph statistics, with four counts in its text field."""
    others = f"{work.runs} {work.read} {work.written} {work.unread}"
    return CUDAGraphStat(work.useful, work.total, work.total - work.useful, others)


def unpack(stat: CUDAGraphStat) -> Workload:
    """Decode what `pack` made."""
    others = map(int, stat.runtime_mode.split())
    return Workload(stat.num_unpadded_tokens, stat.num_padded_tokens, *others)
