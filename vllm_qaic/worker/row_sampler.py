"""Turn the logits of a step's rows into tokens and logprobs."""

from vllm_qaic.batching.row import RequestRow
from vllm_qaic.sampling import Sampler
from vllm_qaic.sampling.grammar import apply_bitmask
from vllm_qaic.sampling.rejection import accept_drafts


class RowSampler:
    """Draws each token just as plain decoding would, so that a draft changes none."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def sample(self, row: RequestRow) -> None:
        """Fill in the row's results from its logits."""
        request = row.request
        if row.every_token and request.pending_prompt_logprobs:
            request.pending_prompt_logprobs.add(row.start, row.logits, self._sampler)
        if not row.wants_logits:
            return
        row.reports_prompt_logprobs = request.pending_prompt_logprobs is not None
        request.pending_prompt_logprobs = None
        if row.sampled:
            row.token_ids = [row.device_token]
            request.sampling.output_token_ids.append(row.device_token)
        else:
            row.token_ids = accept_drafts(row.drafts, lambda index: self._draw(row, index))

    def _draw(self, row: RequestRow, index: int) -> tuple[int, bool]:
        """The token after `index` accepted drafts, and whether it equals the next draft."""
        logits = row.logits[index - row.drafts - 1]
        if row.grammar_masks is not None:
            apply_bitmask(logits, row.grammar_masks[index])
        token_id, logprobs = self._sampler.draw(logits, row.request.sampling)
        if logprobs is not None:
            row.logprobs.append(logprobs)
        return token_id, index < row.drafts and token_id == row.draft_token_ids[index]
