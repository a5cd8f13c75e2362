"""The part of `plan` that estimates latency and throughput, and searches for settings."""

import argparse
import json
import logging
import shlex

from vllm_qaic.cli.output import table
from vllm_qaic.config.parse import with_override
from vllm_qaic.cost.calibration import constants_for
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.cost.timing import Constants
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.lora.plan import adapter_elements
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.graph.ops.recurrent import MAX_CHUNK
from vllm_qaic.models.architectures import native_config
from vllm_qaic.models.recurrent import recurrent_layers
from vllm_qaic.planner.heads import HeadPlan
from vllm_qaic.planner.kv_blocks import blocks_for_one_request
from vllm_qaic.redaction import hide_secrets
from vllm_qaic.tools.sizing.dry_run import DryRun
from vllm_qaic.tools.sizing.estimate import Engine, ProgramCost, Speculation, Traffic, estimate
from vllm_qaic.tools.sizing.search import Candidate, Search, Space, Targets

# Beyond this, the search adds replicas.
_LARGEST_BATCH = 256
_SHOWN = 5


class Estimator:
    """Answers the traffic flags of `plan` for one dry run. Making it traces the model."""

    def __init__(
        self, args: argparse.Namespace, plan: DryRun, input_len: int, output_len: int
    ) -> None:
        self._args = args
        self._plan = plan
        self._engine = plan.arguments
        self._input_len = input_len
        self._output_len = output_len
        self._check()
        self._context = plan.context
        constants, self._calibration = constants_for(args.card)
        self._played = self._played_engine(constants)
        self._cost = ProgramCost(plan.model.hf_config, self._played.spec)
        self._caveat = "These are estimates from a cost model, " + (
            f"with the constants in {self._calibration}."
            if self._calibration
            else "and no card has checked them."
        )

    def _played_engine(self, constants: Constants) -> Engine:
        plan = self._plan
        planned = plan.vllm_config.qaic_plan
        scheduler = plan.vllm_config.scheduler_config
        cache = plan.vllm_config.cache_config
        budget = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
        engine = Engine(
            planned.spec,
            planned.cheapest_first,
            plan.card.placement,
            constants,
            budget,
            scheduler.async_scheduling,
            speculation=self._speculation(constants),
        )
        # The default pool follows the host that serves, which need not be this one.
        if not (cache.num_gpu_blocks_override or cache.kv_cache_memory_bytes):
            return engine
        # vLLM keeps one block for itself.
        blocks = (cache.num_gpu_blocks_override or planned.kv_blocks + 1) - 1
        each = blocks_for_one_request(plan.vllm_config, self._input_len + self._output_len)
        return engine._replace(most_running=max(1, blocks // each))

    def _speculation(self, constants: Constants) -> Speculation | None:
        vllm_config = self._plan.vllm_config
        settings = vllm_config.speculative_config
        rate = self._args.acceptance_rate
        if (settings is None) != (rate is None):
            raise ConfigError(
                "For an estimate, give both --speculative-config and --acceptance-rate."
            )
        if settings is None:
            return None
        speculation = Speculation(settings.num_speculative_tokens, rate)
        if draft := vllm_config.qaic_plan.draft:
            model = (
                draft.model
                if isinstance(draft, HeadPlan)
                else settings.draft_model_config.hf_config
            )
            engine = Engine(draft.spec, draft.cheapest_first, draft.backend.placement, constants, 0)
            return speculation._replace(cost=ProgramCost(model, draft.spec), engine=engine)
        return speculation

    def _check(self) -> None:
        plan = self._plan
        engine = self._engine
        for what, asked in {
            "a pooling model": plan.pools,
            "a model that takes speech": plan.model.is_encoder_decoder,
            "speculative decoding in mixed batches": settings_of(engine).mixed_batches
            and plan.vllm_config.speculative_config,
            "disaggregated serving": engine.kv_transfer_config,
            "prefill with no chunks": engine.enable_chunked_prefill is False,
        }.items():
            if asked:
                raise UnsupportedError(f"plan cannot estimate the speed of {what}.")
        if self._output_len < 2:
            raise ConfigError("--output-len must be at least 2, to have a time between tokens.")
        if (length := self._input_len + self._output_len) > plan.context:
            raise ConfigError(
                f"--input-len and --output-len make {length} tokens, which is above "
                f"max_model_len={plan.context}. Set --max-model-len {length}."
            )

    def estimate(self) -> tuple[dict[str, object], str]:
        """The estimate for one replica with the command line's settings, as data and as text."""
        traffic = Traffic(self._input_len, self._output_len, self._args.concurrency or 1)
        result = estimate(self._cost, self._played, traffic)
        rows = [
            ("Time to first token", f"{result.ttft_ms:.1f} ms", f"bound by {result.ttft_bound}"),
            ("Time per token", f"{result.tpot_ms:.1f} ms", f"bound by {result.tpot_bound}"),
            (
                "Output",
                f"{result.output_tokens_per_s:.1f} tokens/s",
                f"bound by {result.throughput_bound}",
            ),
        ]
        heading = (
            f"For {traffic.concurrency} client(s) of one replica, with {traffic.input_len} tokens "
            f"in and {traffic.output_len} out:"
        )
        data = traffic._asdict() | result._asdict() | {"calibration": self._calibration}
        return data, f"{heading}\n{table(rows)}\n{self._caveat}"

    def search(self) -> list[Candidate]:
        """Every setting that fits, the best first."""
        plan = self._plan
        args = self._args
        if self._played.speculation:
            raise UnsupportedError("plan cannot search for settings with speculative decoding.")
        planned = plan.vllm_config.qaic_plan
        adapters = planned.spec.adapters
        elements = adapter_elements(plan.model.hf_config, adapters) if adapters else 0
        search = Search(
            self._cost,
            planned.facts,
            self._engine.performance_mode,
            self._played,
            elements * planned.facts.footprint.other_weight,
            self._input_len,
            self._output_len,
        )
        targets = Targets(args.max_ttft_ms, args.max_tpot_ms, args.requests_per_s, args.concurrency)
        # The rules would log their choices for every setting that is tried.
        logging.disable(logging.WARNING)
        try:
            return search.run(self._space(), targets)
        finally:
            logging.disable(logging.NOTSET)

    def _space(self) -> Space:
        """What the command line sets stays as it is."""
        engine = self._engine
        card = self._plan.card
        config = card.config
        clients = min(self._args.concurrency or 64, _LARGEST_BATCH, self._played.token_budget)
        batches = {clients, *(2**n for n in range(clients.bit_length()))}
        has_replicas = config.device_group or engine.data_parallel_size > 1
        is_hybrid = recurrent_layers(native_config(self._plan.model.hf_config))
        chunks = (128, MAX_CHUNK) if is_hybrid else (128, 512)
        chunk = config.prefill_seq_len or engine.long_prefill_token_threshold
        has_chips = engine.tensor_parallel_size or settings_of(engine).num_devices
        # Its stages follow from its chips, so the search cannot vary one without the other.
        has_chips = has_chips or engine.enable_expert_parallel
        return Space(
            PRODUCTS[self._args.card],
            chips=[card.chips] if has_chips else (1, 2, 4, 8, 16),
            stages=[config.compiler.stages] if config.compiler.stages > 1 else (1, 2, 4),
            batches=[engine.max_num_seqs]
            if engine.max_num_seqs
            else sorted({max((batch, *config.decode_batch_sizes)) for batch in batches})[-7:],
            chunks=sorted({min(size, self._context) for size in ([chunk] if chunk else chunks)}),
            formats=sorted(
                {(config.mxfp6, config.mxint8_kv), (True, config.mxint8_kv), (True, True)}
            ),
            replicas=engine.data_parallel_size if has_replicas else None,
        )

    def report(self, candidates: list[Candidate]) -> tuple[dict[str, object], str]:
        """The best few settings, each with its command, as data and as text."""
        meeting = [candidate for candidate in candidates if candidate.excess <= 1]
        if meeting:
            lines = ["These settings meet the targets on the fewest cards:"]
        elif candidates:
            lines = ["No setting meets the targets. These come nearest:"]
        else:
            lines = ["No setting fits the memory of the chips that were tried."]
        settings: list[object] = []
        for candidate in (meeting or candidates)[:_SHOWN]:
            placement = candidate.placement
            result = candidate.estimate
            command = self._command(candidate)
            lines.append(
                f"\n{candidate.cards} card(s), as {candidate.replicas} replica(s) of "
                f"{placement.chips} chip(s): first token {result.ttft_ms:.0f} ms, "
                f"{result.tpot_ms:.1f} ms a token, {candidate.output_tokens_per_s:.0f} tokens/s "
                f"in all\n  {command}"
            )
            settings.append(
                {
                    "cards": candidate.cards,
                    "replicas": candidate.replicas,
                    "chips": placement.chips,
                    "stages": placement.stages,
                    "max_num_seqs": candidate.batch,
                    "prefill_chunk": candidate.chunk,
                    "mxfp6": placement.mxfp6,
                    "mxint8_kv": placement.mxint8_kv,
                    "estimate": result._asdict(),
                    "command": command,
                }
            )
        text = "\n".join([*lines, f"\n{self._caveat}"])
        return {"meets_targets": bool(meeting), "settings": settings}, text

    def _command(self, candidate: Candidate) -> str:
        """The user's own flags, and then those that the search has chosen."""
        placement = candidate.placement
        engine = self._engine
        config = self._plan.card.config
        chosen = {
            "max-model-len": engine.max_model_len != self._context and self._context,
            "tensor-parallel-size": not engine.tensor_parallel_size
            and placement.chips // engine.pipeline_parallel_size,
            "data-parallel-size": candidate.replicas != engine.data_parallel_size
            and candidate.replicas,
            "max-num-seqs": not engine.max_num_seqs and candidate.batch,
            "long-prefill-token-threshold": not engine.long_prefill_token_threshold
            and candidate.chunk,
            "quantization": placement.mxfp6 > config.mxfp6 and "mxfp6",
            "kv-cache-dtype": placement.mxint8_kv > config.mxint8_kv and "mxint8",
        }
        if placement.stages != config.compiler.stages:
            with_stages = with_override(engine.additional_config, "stages", placement.stages)
            chosen["additional-config"] = json.dumps(with_stages)
        flags = (
            word for flag, value in chosen.items() if value for word in (f"--{flag}", str(value))
        )
        words = ["vllm", "serve", self._args.model, *self._args.engine_flags, *flags]
        return hide_secrets(shlex.join(words))
