"""Turn the logits of a step's rows into tokens and logprobs."""

from collections.abc import Sequence

from vllm_qaic.errors import RequestError
from vllm_qaic.features.spec_decode.rejection_sampler import RejectionSampler
from vllm_qaic.runtime.batching.row import RequestRow
from vllm_qaic.runtime.sampling import Sampler
from vllm_qaic.runtime.sampling.grammar import apply_bitmask
from vllm_qaic.runtime.sampling.overflow import OVERFLOW, has_overflowed, sampler_overflowed
from vllm_qaic.runtime.sampling.rejection import accept_drafts


class RowSampler:
    """Draws a row's tokens, and verifies its drafts.

    A draft is accepted if plain decoding draws the same token, so drafts change no output. The
    rejection sampler decides instead for the requests that it claims.
    """

    def __init__(self, sampler: Sampler, rejection_sampler: RejectionSampler | None = None) -> None:
        self._sampler = sampler
        self._rejection_sampler = rejection_sampler

    def sample(self, rows: Sequence[RequestRow]) -> None:
        """Fill in the rows' results from their logits, or else their requests' errors."""
        plain = []
        for row in rows:
            request = row.request
            has_more = row.sampled or row.drafts or request.pending_prompt_logprobs is not None
            is_plain = row.wants_logits and request.sampling.only_random and not has_more
            if is_plain and not has_overflowed(row.logits[-1]):
                plain.append(row)
                continue
            try:
                self._sample(row)
            except RequestError as error:
                request.error = str(error)
                row.logprobs.clear()
        if plain:
            states = [row.request.sampling for row in plain]
            tokens = self._sampler.draw_together([row.logits[-1] for row in plain], states)
            for row, token_id in zip(plain, tokens, strict=True):
                row.token_ids = [token_id]

    def _sample(self, row: RequestRow) -> None:
        request = row.request
        if row.every_token and request.pending_prompt_logprobs:
            if any(map(has_overflowed, row.logits)):
                raise RequestError(OVERFLOW)
            request.pending_prompt_logprobs.add(row.start, row.logits, self._sampler)
        if not row.wants_logits:
            return
        row.reports_prompt_logprobs = request.pending_prompt_logprobs is not None
        request.pending_prompt_logprobs = None
        if not row.sampled:
            row.token_ids = accept_drafts(row.drafts, lambda index: self._draw(row, index))
        elif sampler_overflowed(row.device_token, row.logits[-1]):
            raise RequestError(OVERFLOW)
        else:
            row.token_ids = [row.device_token]
            request.sampling.output_token_ids.append(row.device_token)

    def _draw(self, row: RequestRow, index: int) -> tuple[int, bool]:
        """The token after `index` accepted drafts, and whether that accepts the next draft."""
        logits = row.logits[index - row.drafts - 1]
        if has_overflowed(logits):
            raise RequestError(OVERFLOW)
        if row.grammar_masks is not None:
            apply_bitmask(logits, row.grammar_masks[index])
        request = row.request
        draft = row.draft_token_ids[index] if index < row.drafts else None
        verifier = self._rejection_sampler
        if draft is not None and verifier and verifier.verifies(request):
            token_id, accepted, logprobs = verifier.verify(request, index, draft, logits)
        else:
            token_id, logprobs = self._sampler.draw(logits, request.sampling)
            accepted = token_id == draft
        if logprobs is not None:
            row.logprobs.append(logprobs)
        return token_id, accepted
