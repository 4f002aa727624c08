import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Nothing here leaves the machine. The hub's client reads these when it is imported.
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
os.environ["SLURM_CONF"] = os.devnull  # no real cluster, and no search for one in DNS
os.environ.setdefault("SLURM_RL_CACHE", f"{tempfile.gettempdir()}/slurm-rl-tests-{os.getuid()}")  # not the user's own
os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO")  # or importing TRL would silence the replicas of later tests
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import hosts
import tiny
from jobs import ROOT, SUPPORT

sys.modules["fla"] = None  # transformers would take its kernels, even for a model on the CPU


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {name: tiny.save_model(tmp_path_factory.mktemp(name), name == "tied") for name in ("tied", "untied")}


@pytest.fixture
def config(tmp_path, models):
    """The path of a config for the tied model. Its run directory is the fixture `run`."""
    return tiny.save_config(tmp_path, models["tied"])


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def sandbox():
    if os.geteuid() != 0 or not shutil.which("slurmctld", path=os.environ["PATH"] + ":/usr/sbin"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("a throw-away Slurm needs root and Slurm's daemons")
    script, folder = SUPPORT / "slurm-sandbox", tempfile.mkdtemp(prefix="slurm-", dir="/tmp")
    subprocess.run([script, "up", folder, "4", "8"], check=True)
    yield Path(folder)
    subprocess.run([script, "down", folder], check=True)
    shutil.rmtree(folder)


@pytest.fixture
def slurm(sandbox, monkeypatch):
    """A real Slurm: nodes n1 to n4 with 8 CPUs and 8 pretended GPUs each, in the partitions main and urgent."""
    monkeypatch.setenv("SLURM_CONF", str(sandbox / "etc" / "slurm.conf"))
    yield
    subprocess.run(["scancel", "--user=root"], check=True)


@pytest.fixture
def root_with_slurm():
    if os.geteuid() != 0 or not shutil.which("slurmdbd", path=os.environ["PATH"] + ":/usr/sbin"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("a cluster of several hosts needs root and slurmdbd")


@pytest.fixture
def cluster(request, root_with_slurm):
    """A real Slurm on several hosts, with an ordinary user. It is the newest, unless a parameter names another."""
    with hosts.started(getattr(request, "param", "sid")) as started:
        yield started


@pytest.fixture
def cluster_config(cluster):
    """The path of a config for the tied model, in the user's home. Its run directory is `cluster.home / "run"`."""
    config = tiny.save_config(cluster.home, tiny.save_model(cluster.home / "model", tied=True))
    cluster.hand_over()
    return config


@pytest.fixture(scope="session")
def apptainer():
    """Puts it on the PATH, if scripts/test.sh installed it."""
    os.environ["PATH"] += f":{ROOT / '.apptainer' / 'bin'}"
    needs = {
        "Apptainer; scripts/test.sh installs it where it finds micromamba": lambda: shutil.which("apptainer"),
        "access to /dev/fuse": lambda: os.access("/dev/fuse", os.R_OK | os.W_OK),
        "user namespaces": lambda: subprocess.run(["unshare", "--map-root-user", "--net", "true"]).returncode == 0,
    }
    for need, met in needs.items():
        if not met():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"sandboxes need {need}")


def pytest_collection_modifyitems(items):
    """Files of whole runs start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name != "whole_runs")
