"""What one model of a file needs of a host, by its plan."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.errors import ConfigError, explain
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.frontend.problems import copy_of
from vllm_qaic.frontend.shipped import fill_shipped
from vllm_qaic.tools.residents.division import Tenant
from vllm_qaic.tools.sizing.dry_run import DryRun, dry_run, with_room

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

_COUNTS = (1, 2, 4, 8, 16)


class Model:
    """One alias, planned for chips whose memory is no limit."""

    def __init__(
        self, alias: str, given: "EngineArgs", device: DeviceInfo, resident: Sequence[str]
    ) -> None:
        self.changed = lambda **more: Model(alias, copy_of(given, more), device, resident)
        has_size = given.tensor_parallel_size
        self._engine = copy_of(given, {"tensor_parallel_size": has_size or 1})
        self._device = with_room(device)
        try:
            fill_shipped(filled := copy_of(self._engine, {}))
            self.is_compiled = bool(settings_of(filled).program.qpc_path)
            self.run = self._dry_run(self._engine)
        except Exception as error:  # vLLM refuses bad input with errors of any type.
            raise ConfigError(f"{alias}: {explain(error)}") from None
        plan = self.run.plan
        config = plan.main.config
        guests = [own for own in plan.programs.values() if own is not plan.main]
        sharing = sum(own.is_sharing for own in guests)
        self.other_chips = {
            chip
            for own in guests
            if not own.is_sharing
            for chip in own.config.chips.device_group or ()
        }
        self._count = config.chips.count * config.chips.replicas if device.cores else 1
        is_placed = has_size or config.chips.num_devices or self.is_compiled
        is_free = device.cores and resident and not is_placed
        own_cores = None if sharing else config.compiler.num_cores
        cores = config.chips.max_cores or own_cores or device.cores * self.is_compiled
        self.tenant = Tenant(
            alias,
            alias if alias in resident else "",
            not self.run.pools,
            tuple(self._count * n for n in (_COUNTS if is_free else [1])),
            functools.cache(self._size),
            1 + sharing,
            (config.chips.device_group or ()) * bool(device.cores),
            cores * bool(device.cores),
        )

    def _dry_run(self, engine: "EngineArgs") -> DryRun:
        return dry_run(engine, "pro", device=self._device)

    def _size(self, count: int) -> int | None:
        run = self.run
        if count != self._count:
            chips = count // self._count
            try:
                run = self._dry_run(copy_of(self._engine, {"tensor_parallel_size": chips}))
            except ConfigError:
                return None
        plan = run.plan
        context = plan.max_model_len
        state = run.memory.device_kv(context, plan.settings.slots)
        # A pooling model holds one text's attention scores, unless it works in chunks.
        scores = run.memory.scores_per_pair * max(s.seq_len for s in plan.spec.shapes) ** 2
        total = run.memory.weights + (scores if run.pools else state)
        return int(total / plan.device.chips(plan.main.config.chips))
