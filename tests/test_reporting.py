import wandb

from slurm_rl.config import load_config
from slurm_rl.launch.preflight import prepare
from slurm_rl.reporting.reporter import Reporter

WANDB = ["logging.wandb={project: test, mode: offline}", "launcher.env.HF_TOKEN=not-for-wandb"]


def report(config, *steps):
    run = prepare(load_config(config, WANDB))
    reporter = Reporter(run, run.config())
    for step in steps:
        reporter.report({"step": step, f"seen_at_{step}": 0.5})
    reporter.close()
    return run


def test_one_wandb_run_spans_all_launches_and_takes_steps_that_are_done_again(config):
    report(config, 1, 2, 3)
    wandb.teardown()
    run = report(config, 2)
    wandb.teardown()
    records = sorted((run.path / "wandb").glob("offline-run-*/*.wandb"))
    assert {path.name for path in records} == {f"run-{run.identity()}.wandb"}
    assert b"seen_at_2" in records[-1].read_bytes() and b"seen_at_3" not in records[-1].read_bytes()
    assert not any(b"not-for-wandb" in path.read_bytes() for path in records)


def test_a_broken_wandb_costs_no_metrics(config, monkeypatch, caplog):
    monkeypatch.setattr(wandb, "init", lambda **_: 1 / 0)
    assert [row["step"] for row in report(config, 1, 2).metrics.read()] == [1, 2]
    assert "wandb failed" in caplog.text
