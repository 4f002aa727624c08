"""The tutorials' commands, as a user pastes them. Only the copy of the example's config is made smaller."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from jobs import ROOT, metrics
from slurm_rl.config import yaml_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONLINE = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}


def blocks(tutorial, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / f"{tutorial}.md").read_text())


def paste(folder, *command):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout)
    assert done.returncode == 0, command
    return done.stdout


def follow(tutorial, folder, **changes):
    """Runs a tutorial's shell blocks, of which the first copies the example. Returns their output and the metrics."""
    copy, *others = blocks(tutorial, "sh")
    paste(folder, "bash", "-ec", copy)
    config = yaml_text.read(path := folder / tutorial / "config.yaml")
    changed = {key: config[key] | value if isinstance(value, dict) else value for key, value in changes.items()}
    path.write_text(yaml_text.dump(config | changed))
    return paste(folder, "bash", "-ec", "".join(others)), metrics(folder / "runs" / tutorial)


@pytest.fixture(scope="module")
def smollm():
    """The examples' real model, in the hub's cache. This download is all that leaves the machine."""
    code = f"from slurm_rl.data.fetch import fetch_model; print(fetch_model({MODEL!r}))"
    done = subprocess.run([sys.executable, "-c", code], env=ONLINE, capture_output=True, text=True)
    if done.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{MODEL} cannot be downloaded: {done.stderr[-300:]}")
    return {"name": done.stdout.strip()}


@pytest.mark.parametrize(
    ("tutorial", "language", "file"),
    [
        ("own-task", "python", "reward.py"),
        ("own-task", "yaml", "config.yaml"),
        ("tool-agent", "python", "warehouse.py"),
        ("tool-agent", "yaml", "config.yaml"),
    ],
)
def test_a_tutorial_shows_its_examples_files_as_they_are(tutorial, language, file):
    assert blocks(tutorial, language)[0] == (ROOT / "examples" / tutorial / file).read_text()


@pytest.mark.engines
@pytest.mark.long
def test_the_first_tutorial_leads_from_the_csv_to_a_model_that_answers(tmp_path, models):
    """With a tiny random model, so this tests the commands and not the learning."""
    said, rows = follow("own-task", tmp_path, steps=1, model={"name": str(models["tied"])})
    checked, graded = re.findall(r"(?s)\n\n```\n(.*?)```", (ROOT / "docs" / "own-task.md").read_text())[:2]
    assert not {*checked.splitlines(), *graded.splitlines()} - set(said.splitlines())
    assert re.search(r"(?m)^state +finished$", said) and said.count("=== step 1, train, main") == 4
    assert [row["step"] for row in rows if "val_reward" in row] == [0, 1]
    assert "Validation reward" in (tmp_path / "report.html").read_text()
    assert "{'role': 'assistant', 'content': " in paste(tmp_path, sys.executable, "-c", blocks("own-task", "python")[1])


@pytest.mark.long
@pytest.mark.engines
def test_the_second_tutorials_model_calls_its_tool_and_gets_rewards_that_vary(tmp_path, smollm):
    small = {"rollout": {"prompts_per_step": 2}, "validation": {"first_step": 1, "max_prompts": 1}}
    said, rows = follow("tool-agent", tmp_path, steps=1, model=smollm, **small)
    assert rows[-1]["episodes/tool_calls"] > 0 and rows[-1]["zero_std_fraction"] < 1 and rows[-1]["grad_norm"] > 0
    assert "=== step 1, train, main: reward 1" in said
    template = transformers.AutoTokenizer.from_pretrained(tmp_path / "my-agent").chat_template
    assert template == (ROOT / "examples" / "tool-agent" / "tools.jinja").read_text()


@pytest.mark.long
@pytest.mark.engines
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("tutorial", ["own-task", "tool-agent"])
def test_an_example_learns_at_full_length(tmp_path, smollm, tutorial):
    _, rows = follow(tutorial, tmp_path, model=smollm)
    assert rows[-1]["val_reward"] > rows[0]["val_reward"] + 0.1
