"""DAPO's reward: 1 if the reply's last `Answer:` line holds the task's answer. A box alone earns nothing."""

import re

from slurm_rl.config import schema
from slurm_rl.data.tasks import Task

TAIL = 300  # characters of the reply that are searched

_UNITS = (
    "square|ways|integers|dollars|mph|inches|hours|km|units|points|feet|minutes|digits|cents|degrees|cm|gm|pounds|"
    "meters|meals|edges|students|multiples"
)
# Applied in order. Minerva's normalisation, which DAPO uses, drops the same kinds of thing.
_REWRITES = [
    (r"\\(?:boxed|text|textbf|mbox|mathrm|overline)\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
    (rf"\b(?:an?|the)\s|(?<![a-z\\])(?:{_UNITS})\b|\^\{{?\\circ\}}?|\\[!;, ]|\\?\$|\\[()]|\\l?dots|[\s\"*]", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac(\w)(\w)", r"\\frac{\1}{\2}"),
    (r"\\sqrt(\w)", r"\\sqrt{\1}"),
    (r"\.$", ""),
]


def normalise(answer: str) -> str:
    answer = answer.rpartition("=")[2].replace("{,}", ",")
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    return answer.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+", answer) else answer


class AnswerLineEnv:
    def __init__(self, settings: schema.Env, cpus: int) -> None: ...

    async def score(self, task: Task, reply: str) -> float:
        line = re.match(r"(?is).*answer\s*:\s*([^\n]*)", reply[-TAIL:])
        return float(bool(line and (given := normalise(line[1])) and given == normalise(task.answer)))

    async def close(self) -> None: ...
