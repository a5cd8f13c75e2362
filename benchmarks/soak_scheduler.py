"""vLLM's scheduler, noting the stage at which each request is dropped. Clients cannot see it."""

import os

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import RequestStatus


class NotingScheduler(AsyncScheduler):
    """Appends the stage of each dropped request to the file that SOAK_DROPS_FILE names."""

    def finish_requests(self, request_ids, *args, **kwargs):
        """Finish the requests as vLLM does, and note the stage of each that is gone."""
        before = {key: _stage(request) for key, request in self.requests.items()}
        result = super().finish_requests(request_ids, *args, **kwargs)
        with open(os.environ["SOAK_DROPS_FILE"], "a") as file:
            file.writelines(f"{stage}\n" for k, stage in before.items() if k not in self.requests)
        return result


def _stage(request):
    if request.status != RequestStatus.RUNNING:
        return "queued"
    return "decode" if request.num_output_tokens else "prefill"
