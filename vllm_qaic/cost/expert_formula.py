"""The experts' part of the quick formula, in each of their forms."""

from collections import Counter

from vllm_qaic.cost.graph_work import GraphWork
from vllm_qaic.cost.lane_work import Bank, LaneWork
from vllm_qaic.graph.passes.expert_lanes import ExpertLanes
from vllm_qaic.models.info import ModelInfo

# An expert has a gate, an up and a down projection.
_MATRICES = 3


def with_experts(
    work: GraphWork, model: ModelInfo, tokens: int, gathers: bool, lanes: ExpertLanes | None
) -> GraphWork:
    """Complete the work of a run, which has the experts' weights and multiply-adds already."""
    size = model.size
    layers = model.work.expert_layers
    hidden = size.hidden_size
    inner = size.expert_weights // (layers * size.experts * _MATRICES * hidden)
    if gathers:
        choices = layers * tokens * size.chosen_experts
        return work._replace(
            gathered_weights=choices * _MATRICES * inner * hidden,
            exchanged_elements=work.exchanged_elements + choices * inner,
        )
    if lanes is None:
        results = layers * size.experts * tokens * (2 * inner + hidden)
        banks = _banks(size.experts, tokens, hidden, inner, None, layers)
        # Each expert's rows for the last projection are spread from the tokens' own.
        spread = layers * size.experts * tokens * inner
        return work._replace(
            exchanged_elements=work.exchanged_elements + spread,
            lanes=LaneWork(banks, crossing=results),
        )
    layout = lanes.layout(size.experts)
    rounds = layers * layout.rounds
    banks = _banks(layout.lanes, tokens, hidden, inner, size.chosen_experts / size.experts, rounds)
    padding = sum(bank.weights * count for bank, count in banks) - size.expert_weights
    # A round packs and masks its lanes' rows, and picks, masks and adds each chip's choices.
    rows = rounds * tokens * (2 * layout.lanes + 3 * layout.chips * size.chosen_experts)
    return work._replace(
        matmul_weights=work.matmul_weights + padding,
        multiply_adds=work.multiply_adds + padding * tokens,
        vector_elements=work.vector_elements + rows * hidden,
        lanes=LaneWork(banks, sent=layers * layout.chips * tokens * hidden),
    )


def with_head_groups(work: GraphWork, model: ModelInfo, tokens: int, groups: int) -> GraphWork:
    """The same for attention whose projections are batched by groups of heads."""
    size = model.size
    queries = size.heads * size.head_size // groups
    keys = size.kv_heads * size.head_size // groups
    banks = Counter(dict(work.lanes.banks))
    banks[Bank(groups, tokens, size.hidden_size, queries + 2 * keys)] += size.layers
    banks[Bank(groups, tokens, queries, size.hidden_size)] += size.layers
    sent = work.lanes.sent + size.layers * groups * tokens * size.hidden_size
    return work._replace(lanes=work.lanes._replace(banks=tuple(banks.items()), sent=sent))


def _banks(
    lanes: int, rows: int, hidden: int, inner: int, load: float | None, count: int
) -> tuple[tuple[Bank, int], ...]:
    first = Bank(lanes, rows, hidden, inner, load)
    last = Bank(lanes, rows, inner, hidden, load)
    return (first, 2 * count), (last, count)
