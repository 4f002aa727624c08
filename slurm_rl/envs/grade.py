"""Grade JSONL rows {"response": ..., "answer": ...} as training would, and print one {"reward": x} for each."""

import argparse
import asyncio
import importlib.util
import json
import os
import sys
from collections.abc import Sequence

from slurm_rl.config import schema
from slurm_rl.data.rows import ANSWER_COLUMNS, Row, column, gold_answer, open_rows, read_rows
from slurm_rl.data.tasks import Task
from slurm_rl.envs import ENVS
from slurm_rl.errors import RunError


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("slurm-rl grade", description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--env", choices=ENVS, default="math", help="the verifier (default: math)")
    arguments = parser.parse_args(argv)
    with open_rows(arguments.file) as file:
        replies = [reply for _, reply in read_rows(file, _reply)]
    if arguments.env == "math" and not importlib.util.find_spec("math_verify"):
        raise RunError("grading needs math-verify, which this Python lacks; run scripts/install.sh")
    asyncio.run(_grade(replies, schema.Env(name=arguments.env)))


def _reply(row: Row) -> tuple[Task, str]:
    reply = column(row, None, ("response",), "rename the right one")
    if not isinstance(reply, str):
        raise ValueError("the response must be text")
    return Task("", gold_answer(column(row, None, ANSWER_COLUMNS, "rename the right one"))), reply


async def _grade(replies: list[tuple[Task, str]], settings: schema.Env) -> None:
    env = ENVS[settings.name](settings, len(os.sched_getaffinity(0)))
    try:
        for number, score in enumerate([asyncio.create_task(env.score(*reply)) for reply in replies], 1):
            if (reward := await score) is None:
                print(f"row {number}: grading ran out of time or memory, which counts as 0", file=sys.stderr)
            print(json.dumps({"reward": reward or 0.0}))
    finally:
        await env.close()
