"""Reads one JSON pair [reply, answer] a line, and prints each one's reward."""

import json
import logging
import resource
import sys

from math_verify import parse, verify

MEMORY_BYTES = 2 * 2**30


def grade(reply: str, answer: str) -> float:
    # math-verify finds LaTeX only between delimiters, and answers in data sets are usually bare.
    delimited = any(mark in answer.replace("\\$", "") for mark in ("$", "\\(", "\\[", "\\boxed"))
    gold = parse(answer if delimited else f"\\boxed{{{answer}}}", parsing_timeout=None)
    return float(verify(gold, parse(reply, parsing_timeout=None), timeout_seconds=None))


def main() -> None:
    logging.disable(logging.WARNING)  # it warns that its own time limits are off; the parent holds ours
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    if grade("So $\\frac{1}{2}$.", "0.5") != 1:  # builds the parser, and it hides its errors as wrong answers
        sys.exit("math-verify fails a right answer; is its antlr4 runtime installed?")
    print("ready", flush=True)
    for line in sys.stdin:
        print(grade(*json.loads(line)), flush=True)


if __name__ == "__main__":
    main()
