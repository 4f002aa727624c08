"""Running the product as a user does, and looking at what it leaves."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
LAUNCH = [sys.executable, "-m", "slurm_rl.launch"]


def launch(*arguments, **options):
    return subprocess.run([*LAUNCH, *map(str, arguments)], capture_output=True, text=True, **options)


def succeed(*arguments, **options):
    result = launch(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def launched(*arguments):
    command = [*LAUNCH, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def with_fault(name):
    """Overrides that make the job's programs load tests/faults/sitecustomize.py."""
    path = ":".join([str(ROOT / "tests" / "faults"), *sys.path[1:]])
    return [f"launcher.env.PYTHONPATH={path}", f"launcher.env.FAULT={name}"]


def metrics(run):
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def errors(run):
    return [row["token_mult_prob_error"] for row in metrics(run) if row["step"]]


def until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.2)
    return result


def until_training(run, process):
    until(lambda: len(metrics(run)) >= 2 or process.poll() is not None, 600)
    assert process.poll() is None, process.communicate()


def processes(run, program=None):
    """The live processes that were started for this run directory, with their environments."""
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            env = process.environ()
            ours = env.get("SLURM_RL_ATTEMPT", "").startswith(f"{run}/")
            if ours and program in (None, env["SLURM_RL_PROGRAM"]):
                found |= {one: env for one in (process, *process.children(recursive=True))}  # vLLM's hide theirs
            elif program is None and any(word.startswith(f"{run}/attempts/") for word in process.cmdline()):
                found[process] = env
    return found


def alive(some):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in some if lives(process)]


def listening(some):
    addresses = set()
    for process in some:
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses |= {one.laddr for one in process.net_connections("tcp") if one.status == psutil.CONN_LISTEN}
    return addresses
