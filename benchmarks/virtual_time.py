"""Runs a simulation on a clock that jumps whenever everything sleeps. Computing takes no time on it, so the result does
not depend on the machine or on its load.
"""

import asyncio
import selectors
from collections.abc import Coroutine
from typing import Any
from unittest import mock


class _Selector(selectors.DefaultSelector):
    now, threads = 0.0, 0

    def select(self, timeout: float | None = None) -> Any:
        """What was written to a socket on this machine can be read at once, so only a thread is worth waiting for."""
        events = super().select(None if timeout != 0 and (self.threads or timeout is None) else 0)
        self.now += 0 if events or not timeout else timeout
        return events


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, selector: _Selector) -> None:
        super().__init__(selector)
        self._jumping = selector

    def run_in_executor(self, *arguments: Any) -> Any:
        def ended(_: Any) -> None:
            self._jumping.threads -= 1

        self._jumping.threads += 1
        (future := super().run_in_executor(*arguments)).add_done_callback(ended)
        return future


def run[T](work: Coroutine[Any, Any, T]) -> T:
    selector = _Selector()
    with mock.patch("time.monotonic", lambda: selector.now):
        return asyncio.run(work, loop_factory=lambda: _Loop(selector))
