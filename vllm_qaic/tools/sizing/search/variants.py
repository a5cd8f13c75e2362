"""The engines that a search may try. What the command line sets stays as it is."""

import copy
import dataclasses
import itertools
import logging
from typing import Any, NamedTuple

from vllm.config import KVTransferConfig

from vllm_qaic.config.parse import with_override
from vllm_qaic.config.schema import Formats
from vllm_qaic.errors import ConfigError
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.graph.ops.recurrent import MAX_CHUNK
from vllm_qaic.planner.plan import plan
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import ContextRule
from vllm_qaic.tools.sizing.checks import has_estimate
from vllm_qaic.tools.sizing.dry_run import DryRun, card_device, dry_run
from vllm_qaic.tools.sizing.search.targets import Targets

PRODUCER = "kv_producer"
CONSUMER = "kv_consumer"
PAGED = "paged_kv"
MIXED = "mixed_batches"
CONNECTOR = "QaicConnector"
# The vendor has measured this many on a card. The engine uses fewer where those are faster.
LOOKUP = {"method": "ngram", "num_speculative_tokens": 4}
# Beyond this, the search adds replicas.
_LARGEST_BATCH = 256


class Layout(NamedTuple):
    """One replica's chips, and its number formats."""

    chips: int
    stages: int
    formats: Formats


class Choice(NamedTuple):
    """The other settings that vary. With a chunk of 0, the planner chooses."""

    batch: int
    chunk: int = 0
    switch: str = ""


class Family(NamedTuple):
    """Engines with the same config in vLLM: the user's, with perhaps some of these features."""

    run: DryRun
    looks_up: bool = False
    role: str = ""
    # A prompt's chunks are all queued in one step. That delays decoding, and keeps stages busy.
    whole_prompts: bool = False

    def changed(
        self, looks_up: bool, role: str = "", whole_prompts: bool = False
    ) -> "Family | None":
        """The user's engine with these features, or None if they do not suit it."""
        given = copy.deepcopy(self.run.arguments)
        if whole_prompts:
            is_set = given.enable_chunked_prefill is not None or given.long_prefill_token_threshold
            if is_set or self.run.pools or self.run.model.takes_speech:
                return None
            given.enable_chunked_prefill = False
            # vLLM checks the budget of a step against this.
            given.max_model_len = self.run.plan.max_model_len
        if looks_up:
            given.speculative_config = dict(LOOKUP)
        if role:
            given.kv_transfer_config = KVTransferConfig(kv_connector=CONNECTOR, kv_role=role)
        if role == PRODUCER:
            given.additional_config = with_override(given.additional_config, "prefill_only", True)
        # The log has said all that there is to say of the user's own engine.
        logging.disable(logging.WARNING)
        try:
            run = dry_run(given, self.run.card, self.run.plan.max_model_len)
        except ValueError:  # vLLM's own refusals are no ConfigErrors.
            return None
        finally:
            logging.disable(logging.NOTSET)
        return Family(run._replace(arguments=self.run.arguments), looks_up, role, whole_prompts)

    def layouts(self, targets: Targets) -> list[Layout]:
        """Each that one host can hold, in the formats that round most."""
        given = self.run.arguments
        config = self.run.plan.settings.config
        # With expert parallelism the stages follow from the chips, so neither can vary alone.
        has_chips = given.tensor_parallel_size or settings_of(given).chips.num_devices
        is_fixed = has_chips or given.enable_expert_parallel
        most = targets.cards_per_host * self.run.product.chips
        if is_fixed and config.chips.count > most:
            raise ConfigError(
                f"A replica has {config.chips.count} chips, and a host {most}. "
                "Raise --cards-per-host, or use fewer chips."
            )
        chips = [config.chips.count] if is_fixed else [n for n in (1, 2, 4, 8, 16) if n <= most]
        stages = [config.compiler.stages] if config.compiler.stages > 1 else [1, 2, 4]
        if self.run.pools or (self.role == CONSUMER and not is_fixed):
            stages = stages[:1]
        stages = [count for count in stages if count > 1 or not self.whole_prompts]
        pairs = itertools.product(chips, stages)
        return [Layout(*pair, self.formats()[-1]) for pair in pairs if pair[0] % pair[1] == 0]

    def formats(self) -> list[Formats]:
        """The user's own, and then those that round more."""
        own = self.run.plan.settings.config.formats
        has_cache = not self.run.pools and bool(self.run.plan.main.model.size.layers)
        rounded = Formats(True, own.mxint8_kv or has_cache)
        return [*dict.fromkeys([own, Formats(True, own.mxint8_kv), rounded])]

    def batches(self, targets: Targets, has_arrivals: bool) -> list[int]:
        """The values of max_num_seqs, smallest first."""
        settings = self.run.plan.settings
        if self.run.arguments.max_num_seqs or (self.run.pools and has_arrivals):
            return [settings.slots]
        usual = _LARGEST_BATCH if has_arrivals else targets.concurrency or 64
        room = settings.token_budget // (1 + settings.drafts)
        most = min(usual, _LARGEST_BATCH, room, 16 if self.role == PRODUCER else room)
        sizes = {most, *(2**n for n in range(most.bit_length()))}
        listed = settings.config.shapes.decode_batch_sizes
        return sorted({max((size, *listed)) for size in sizes})

    def chunks(self) -> list[int]:
        """The chunks to try beside the planner's own."""
        plan = self.run.plan
        given = self.run.arguments
        is_set = plan.settings.config.shapes.prefill_seq_len or given.long_prefill_token_threshold
        if is_set or plan.main.model.takes_speech or self.run.pools or self.role == CONSUMER:
            return []
        longest = MAX_CHUNK if plan.main.model.recurrent_layers else 512
        return sorted({min(size, plan.max_model_len) for size in (128, 256, longest)})

    def is_open(self, switch: str) -> bool:
        """Whether the user has left a switch unset, and it could be of use."""
        is_idle = self.run.pools or self.role == PRODUCER or (self.role and switch == MIXED)
        return not is_idle and switch not in self.run.plan.settings.config.explicit

    @property
    def has_chunks(self) -> bool:
        """Whether vLLM's scheduler cuts prompts into chunks."""
        return bool(self.run.vllm_config.scheduler_config.enable_chunked_prefill)

    def threshold(self, choice: Choice) -> int:
        """The long_prefill_token_threshold for a choice, or 0. It would cut a whole prompt up."""
        return choice.chunk * self.has_chunks

    def keys(self, choice: Choice) -> dict[str, Any]:
        """The plugin's keys for a choice."""
        keys: dict[str, Any] = {choice.switch: True} if choice.switch else {}
        if choice.chunk and not self.has_chunks:
            keys["prefill_seq_len"] = choice.chunk
        return keys

    def plan(self, layout: Layout, choice: Choice) -> Plan | None:
        """None if the engine would refuse these settings."""
        given = self.run.plan
        keys = self.keys(choice)
        # Or the planner would choose a producer's stages again.
        explicit = given.settings.config.explicit | {"stages", *keys}
        keys |= dict(num_devices=layout.chips, stages=layout.stages, formats=layout.formats)
        settings = dataclasses.replace(
            given.settings.with_keys(explicit=explicit, **keys),
            context=given.max_model_len,
            context_rule=ContextRule.GIVEN,
            slots=choice.batch,
            threshold=self.threshold(choice) or given.settings.threshold,
        )
        device = card_device(self.run.card).within(settings.config.chips.max_cores)
        try:
            planned = plan(settings, self.run.model, device)
        except ConfigError:
            return None
        return planned if has_estimate(planned) else None
