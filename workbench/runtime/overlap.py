"""Runs a collective beside the current stream."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from workbench.runtime.group import Group
from workbench.runtime.traceable import REHEARSING


class Handle:
    """A collective in flight. It keeps the call's tensors alive."""

    def __init__(self, result: Any, done: list[torch.cuda.Event], buffers: list[Tensor]) -> None:
        self._result, self._done, self._buffers = result, done, buffers

    def wait(self) -> Any:
        """Order the current stream after the collective, and give its result. The host goes on."""
        for event in self._done:
            torch.cuda.current_stream(event.device).wait_event(event)
        return self._result


def run(
    group: Group,
    async_op: bool,
    launch: Callable[[], object],
    result: Any,
    *buffers: Iterable[Tensor] | None,
) -> Any:
    """Launch, and give `result`; or with `async_op` launch on the group's own stream."""
    if REHEARSING.get():
        return result
    if not async_op:
        launch()
        return result
    tensors = [tensor for each in buffers for tensor in each or ()]
    gpus = [device for device in dict.fromkeys(group.devices) if device.type == "cuda"]
    sides = group.side_streams = group.side_streams or [torch.cuda.Stream(gpu) for gpu in gpus]
    with ExitStack() as stack:
        for side in sides:
            side.wait_stream(torch.cuda.current_stream(side.device))  # the inputs are ready
            stack.enter_context(torch.cuda.stream(side))
        launch()
    for side in sides:  # also if the handle is dropped, the allocator waits for the call
        for tensor in tensors:
            if tensor.device == side.device:
                tensor.record_stream(side)
    return Handle(result, [side.record_event() for side in sides], tensors)
