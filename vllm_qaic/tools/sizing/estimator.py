"""Estimate the speed of a dry run's engine, or of another plan for the same model."""

from vllm_qaic.cost.calibration import constants_for
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.planner.records import Plan, ProgramPlan
from vllm_qaic.planner.settings import DRAFT, MAIN
from vllm_qaic.program.programs import build_of
from vllm_qaic.runtime.batching.pack import prefills_apart
from vllm_qaic.tools.sizing.dry_run import DryRun
from vllm_qaic.tools.sizing.estimate import Estimate, Speculation, TimedProgram, estimate
from vllm_qaic.tools.sizing.program_cost import ProgramCost
from vllm_qaic.tools.sizing.schedule import Schedules


class Estimator:
    """For one model, one card and one kind of request. Making it traces the model."""

    def __init__(
        self, run: DryRun, input_len: int, output_len: int, acceptance_rate: float | None = None
    ) -> None:
        self.run = run
        self.input_len = input_len
        self.output_len = output_len
        self._rate = acceptance_rate
        self._check()
        self.constants, self.calibration = constants_for(run.card)
        self._schedules = Schedules(run.vllm_config, input_len, output_len)
        roles = run.plan.programs.keys() & {MAIN, DRAFT}
        builds = {role: build_of(run.vllm_config, run.plan, role, False) for role in roles}
        self.costs = {role: ProgramCost(builds[role].checkpoint.config) for role in roles}

    def estimate(self, plan: Plan, concurrency: int, main: TimedProgram | None = None) -> Estimate:
        """For one replica that has so many clients. `main` may give its main program's times."""
        speculation = None
        if self._rate is not None:
            draft = self._timed(plan.draft, DRAFT) if plan.draft else None
            speculation = Speculation(plan.settings.drafts, self._rate, draft)
        events = self._schedules.of(plan, concurrency)
        return estimate(events, self.output_len, main or self._timed(plan.main, MAIN), speculation)

    def _timed(self, program: ProgramPlan, role: str) -> TimedProgram:
        return TimedProgram(program, self.costs[role], self.run.product, self.constants)

    def _check(self) -> None:
        plan = self.run.plan
        settings = plan.settings
        if not self.run.product.has_speed:
            raise UnsupportedError(
                f"No speed is published for the {self.run.product.title}, so plan estimates none. "
                "Leave out the flags for traffic and targets."
            )
        if self.run.pools:
            raise UnsupportedError("plan cannot estimate the speed of a pooling model.")
        joins_phases = not prefills_apart(plan.main.decoder)
        for what, asked in {
            "a model that takes speech": plan.main.model.takes_speech,
            "speculation in runs that also prefill": settings.speculation and joins_phases,
            "disaggregated serving": settings.transfer,
            "prefill with no chunks": self.run.arguments.enable_chunked_prefill is False,
        }.items():
            if asked:
                raise UnsupportedError(f"plan cannot estimate the speed of {what}.")
        if self.output_len < 2:
            raise ConfigError("--output-len must be at least 2, to have a time between tokens.")
        if (length := self.input_len + self.output_len) > plan.max_model_len:
            raise ConfigError(
                f"--input-len and --output-len make {length} tokens, which is above "
                f"max_model_len={plan.max_model_len}. Set --max-model-len {length}."
            )
        if (settings.speculation is None) != (self._rate is None):
            raise ConfigError(
                "For an estimate, give both --speculative-config and --acceptance-rate."
            )
