"""`check --model`: fetches a model's config.json, and has a Python with the engines compare a tiny copy."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from slurm_rl.config import Config
from slurm_rl.data.fetch import fetch_model, is_hub_name
from slurm_rl.errors import InputError, RunError
from slurm_rl.install import engines
from slurm_rl.install.machine import install_command
from slurm_rl.models import FAMILIES, load_spec
from slurm_rl.models.folder import read_json
from slurm_rl.rundir import files
from slurm_rl.rundir.stages import Stage

_ENGINES = ["torch", "megatron", "transformers"]
# One rank on a CPU, which neither downloads anything nor listens beyond this machine.
_ENV = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "USE_HUB_KERNELS": "0"}


def check_model(name: str, family: str | None, config: Config | None) -> str:
    """Returns what to say if the trainer agrees with transformers, and raises an InputError otherwise."""
    folder, family = _folder(name), family and os.path.abspath(os.path.expanduser(family))
    if family or read_json(folder / "config.json").get("model_type") in FAMILIES:
        load_spec(folder, family)  # what this refuses needs no engine
    with tempfile.TemporaryDirectory(prefix="slurm-rl-") as scratch:
        result, python = Path(scratch, "verdict.json"), _python(config)
        command = [*python.command, "-m", "slurm_rl.parity", str(result), str(folder), *filter(None, [family])]
        print(f"Building a tiny copy of {name}, which takes about a minute", file=sys.stderr, flush=True)
        env = {"OMP_NUM_THREADS": "2"} | os.environ | dict(python.env) | _ENV  # a login node is shared
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if not result.exists():
            ending = "\n".join(done.stderr.strip().splitlines()[-12:]) or f"it ended with status {done.returncode}"
            raise RunError(f"the trainer cannot run a tiny copy of {name}:\n{ending}")
        agrees, text = files.read_json(result)
    if not agrees:
        raise InputError(text)
    return text


def _folder(name: str) -> Path:
    if stage := Stage.named(name):
        return stage.base
    if is_hub_name(name):
        return fetch_model(name, config_only=True, key="--model")
    if not (path := Path(name).expanduser()).exists():
        raise InputError(f"--model {name}: does not exist; give a folder with a config.json, or a hub name")
    return (path.parent if path.name == "config.json" else path).absolute()


def _python(config: Config | None) -> engines.Python:
    """This one, or else the trainer's own, if that is in no container."""
    pythons = [engines.Python((sys.executable,))]
    if config and (resources := config.launcher.resources("trainer")).python and not resources.container:
        pythons += [engines.Python((os.path.expanduser(resources.python),), tuple(resources.env.items()))]
    for python in pythons:
        if (found := engines.installed("trainer", _ENGINES, python)) and not found["missing"]:
            return python
    raise RunError(
        f"--model needs torch, Megatron-Core and transformers in this Python or in launcher.python; "
        f"run {install_command('engines')}, or run this command inside the trainer's container"
    )
