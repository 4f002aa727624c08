"""Reward 1 if math-verify finds the reply's answer equal to the task's, else 0.

Grading runs in processes that can be killed: some replies send sympy into a computation that no signal interrupts.
"""

import asyncio
import contextlib
import json
import sys
from asyncio.subprocess import PIPE, Process

from slurm_rl.config import schema
from slurm_rl.data.tasks import Task
from slurm_rl.errors import RunError


class MathEnv:
    def __init__(self, settings: schema.Env, cpus: int) -> None:
        self._timeout_s = settings.timeout_s
        self.workers = min(max(cpus // 2, 1), 16)
        self._idle: asyncio.Queue[Process | None] = asyncio.LifoQueue()  # None: a worker yet to be started
        for _ in range(self.workers):
            self._idle.put_nowait(None)

    async def score(self, task: Task, reply: str) -> float | None:
        worker, verdict = await self._idle.get(), b""
        try:
            worker = worker or await _start()
            assert worker.stdin and worker.stdout
            worker.stdin.write(json.dumps([reply, task.answer]).encode() + b"\n")
            with contextlib.suppress(TimeoutError):
                verdict = await asyncio.wait_for(worker.stdout.readline(), self._timeout_s)
            return json.loads(verdict) if verdict else None
        finally:
            self._idle.put_nowait(worker if verdict else None)
            if not verdict:
                await _kill(worker)

    async def close(self) -> None:
        while not self._idle.empty():
            await _kill(self._idle.get_nowait())


async def _start() -> Process:
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "slurm_rl.envs.math_worker", stdin=PIPE, stdout=PIPE
    )
    assert worker.stdout
    if not await worker.stdout.readline():
        raise RunError("the math grader did not start; its error is in the coordinator's log")
    return worker


async def _kill(worker: Process | None) -> None:
    if worker:
        with contextlib.suppress(ProcessLookupError):
            worker.kill()
        await worker.wait()
