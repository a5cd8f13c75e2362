"""Carry a step's statistics to the server, where the metrics are.

Only one field of a runner's output gets there as it is: that for the padding of CUDA graphs.
"""

from vllm.compilation.cuda_graph import CUDAGraphStat

from vllm_qaic.runtime.workload import Workload


def pack(work: Workload, overflows: int = 0) -> CUDAGraphStat:
    """Encode a workload, and how many requests have overflowed, as CUDA graph statistics."""
    others = f"{overflows} {work.runs} {work.read} {work.written} {work.unread}"
    return CUDAGraphStat(work.useful, work.total, work.total - work.useful, others)


def unpack(stat: CUDAGraphStat) -> tuple[Workload, int]:
    """Decode what `pack` made."""
    overflows, *others = map(int, stat.runtime_mode.split())
    return Workload(stat.num_unpadded_tokens, stat.num_padded_tokens, *others), overflows
