"""vLLM's scheduler, which also ends a request at plait's stop strings, before it schedules another token."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.request import RequestStatus

from plait.rollout.ending import stop_strings


class Scheduler(StockScheduler):
    def _update_request_with_output(self, request: Any, *args: Any, **options: Any) -> tuple[list[int], bool]:
        new, stopped = super()._update_request_with_output(request, *args, **options)
        asked = request.sampling_params.extra_args
        strings = asked["sampling"].stop
        if new and strings and stop_strings(asked["folder"], strings).end(request.output_token_ids):
            request.status, stopped = RequestStatus.FINISHED_STOPPED, True
        return new, stopped
