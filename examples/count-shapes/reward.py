import re


def score(reply: str, answer: str) -> float:
    """1 if the reply has the right number and no other, and otherwise 0."""
    return float(re.findall(r"\d+", reply) == [answer])
