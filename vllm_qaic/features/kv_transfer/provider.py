"""The worker's side of the connector: it uploads fetched entries, and downloads new ones."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.features.kv_transfer.exchange import Arrays, Exchange
from vllm_qaic.features.kv_transfer.layout import EntryLayout
from vllm_qaic.graph.signature import Indexing, Signature
from vllm_qaic.runtime.batching.protocols import InputProvider
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.batching.row import RequestRow

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

logger = logging.getLogger(f"vllm.{__name__}")


class KVTransferProvider(InputProvider):
    """Copies a prompt's state in or out, as the connector's metadata for a step says.

    That state is the one after all of the prompt but its last token.
    """

    def __init__(self, exchange: Exchange, signature: Signature) -> None:
        self._exchange = exchange
        self._layout = EntryLayout(signature)
        self._has_rings = bool(signature.states_with(Indexing.RING))
        self._is_hybrid = bool(signature.states_with(Indexing.RECURRENT))
        # By request: the entries that were fetched for this step, and the keys of those to save.
        self._loads: Mapping[str, Arrays] = {}
        self._save_keys: dict[str, str] = {}
        # The downloads that are under way, with their keys.
        self._downloads: dict[RequestRow, tuple[str, Arrays]] = {}

    def update(self, scheduled: "SchedulerOutput", requests: Mapping[str, Request]) -> None:
        """Read the connector's metadata."""
        metadata = scheduled.kv_connector_metadata
        self._loads = metadata.loads
        keys = self._save_keys | metadata.save_keys
        self._save_keys = {id_: key for id_, key in keys.items() if id_ in requests}

    def prepare(self, rows: Sequence[RequestRow]) -> None:
        """Let a row start from the state that another engine has computed."""
        for row in rows:
            if (arrays := self._loads.get(row.request.id)) is None:
                continue
            row.loaded_state = self._layout.to_state(arrays, len(row.request.prompt) - 1)
            if row.loaded_state is None:
                logger.warning(
                    "An entry does not fit this program, so its prompt is computed here."
                )

    def fill(self, row: RequestRow) -> None:
        """Add a download to the row in which a prompt that is to be saved ends."""
        request = row.request
        if request.id not in self._save_keys:
            return
        # A recurrent state must be caught before the last token. KV can wait until after it.
        due = len(request.prompt) - 1 if self._is_hybrid else row.stop
        if row.stop < len(request.prompt) - self._is_hybrid or due < row.start:
            return
        # A request that resumes after its prompt no longer has that prompt's window.
        if self._has_rings and row.start >= len(request.prompt):
            return
        arrays = self._layout.empty_state(len(request.prompt) - 1)
        download = Transfer(row.slot, 0, arrays, upload=False)
        if due == row.start:
            row.transfers.append(download)
        elif self._has_rings and not self._is_hybrid:
            row.ring_saves.setdefault(len(request.prompt), []).append(download)
        else:
            row.saves.setdefault(due, []).append(download)
        self._downloads[row] = (self._save_keys.pop(request.id), arrays)

    def observe(self, rows: Sequence[RequestRow]) -> None:
        """Store what has been downloaded."""
        for row in rows:
            if download := self._downloads.pop(row, None):
                key, state = download
                self._exchange.store(key, self._layout.to_entry(state, len(row.request.prompt) - 1))
