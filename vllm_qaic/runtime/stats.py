"""Carry a step's statistics to the server, where the metrics are.

Only one field of a runner's output gets there as it is: that for the padding of CUDA graphs.
"""

from vllm.compilation.cuda_graph import CUDAGraphStat

from vllm_qaic.runtime.workload import Workload


def pack(work: Workload, overflows: int, busy_seconds: float) -> CUDAGraphStat:
    """Encode a workload, how many requests have overflowed, and the device's time."""
    counts = (overflows, int(1e6 * busy_seconds), work.runs, work.read, work.written, work.unread)
    others = " ".join(map(str, counts))
    return CUDAGraphStat(work.useful, work.total, work.total - work.useful, others)


def unpack(stat: CUDAGraphStat | None) -> tuple[Workload, int, float]:
    """Decode what `pack` made, for a step that has any work."""
    if stat is None:
        return Workload(0, 0, 0), 0, 0
    overflows, microseconds, *others = map(int, stat.runtime_mode.split())
    work = Workload(stat.num_unpadded_tokens, stat.num_padded_tokens, *others)
    return work, overflows, microseconds / 1e6
