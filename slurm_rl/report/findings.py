"""What a run's metrics say is going wrong, in plain words and with what to try."""

from collections.abc import Iterator
from statistics import fmean, median

from slurm_rl.rundir.metrics import Row

WINDOW = 5  # steps at the beginning and at the end of a run, whose values are compared


def findings(rows: list[Row]) -> list[str]:
    steps = [row for row in rows if row["step"] and {"reward", "loss"} & row.keys()]
    return [*_of_batches(steps), *_of_trends(steps), *_of_validation(rows), *_of_validation_loss(rows)]


def _of_batches(steps: list[Row]) -> Iterator[str]:
    if (truncated := _ends(steps, "truncated_fraction")[1]) > 0.5:
        yield (
            f"Most replies are truncated: {truncated:.0%} reach the length limit. Raise rollout.max_new_tokens or "
            "model.max_seq_len, or ask for shorter replies in the prompt."
        )
    if (flat := _ends(steps, "zero_std_fraction")[1]) > 0.8:
        yield (
            f"Rewards hardly vary: in {flat:.0%} of the groups all replies get the same reward, so they teach nothing. "
            "Read some with `slurm-rl rollouts`. If the reward is right, use prompts that suit the model, or set "
            "data.skip_solved and data.skip_hopeless."
        )
    if steps and all(row.get("value_loss") == 0 == row.get("reward") for row in steps[-WINDOW:]):
        yield (
            "Every reward is 0, so neither the critic nor the policy learns. Read some replies with "
            "`slurm-rl rollouts`. If the reward is right, use prompts that suit the model."
        )
    if (failed := _ends(steps, "reward_failures")[1]) >= 1:
        yield (
            f"The reward fails on about {failed:.0f} replies a step, which are not trained on. "
            "`slurm-rl rollouts --failed` shows why."
        )
    if skipped := sum(row.get("skipped_updates") or 0 for row in steps[-WINDOW:]):
        yield (
            f"The gradient was not finite in {skipped:.0f} recent updates, which were skipped. "
            "Look at max_abs_advantage, and lower trainer.lr."
        )


def _of_trends(steps: list[Row]) -> Iterator[str]:
    before, now = _ends(steps, "approx_entropy")
    if len(steps) >= 2 * WINDOW and now < min(0.1, before / 4):
        yield (
            f"Entropy has collapsed, from {before:.2g} to {now:.2g} nats a token, so the model has stopped exploring. "
            "Unless the task is solved, lower trainer.lr, or raise algorithm.clip_high or algorithm.entropy_coef."
        )
    before, now = _ends(steps, "token_mult_prob_error")
    if len(steps) >= 2 * WINDOW and now > 1.05 and now - 1 > 2 * (before - 1):
        yield (
            f"The log-prob error is rising, from {before:.3f} to {now:.3f}: generator and trainer disagree more and "
            "more. Lower trainer.lr or rollout.max_age, or set algorithm.mismatch: tis with algorithm.mismatch_high: 2."
        )


def _of_validation(rows: list[Row]) -> Iterator[str]:
    scored = [row for row in rows if row.get("val_reward") is not None]
    alike = [row for row in scored if row.get("validation_setup") == scored[-1].get("validation_setup")]
    if len(alike) >= 4:
        best, now = max(alike, key=lambda row: row["val_reward"]), fmean(row["val_reward"] for row in alike[-2:])
        if best["val_reward"] - now > max(0.2 * abs(best["val_reward"]), 0.05) and best not in alike[-2:]:
            yield (
                f"Validation reward has fallen from {best['val_reward']:.3f} at step {best['step']:.0f} to {now:.3f}. "
                "Export with `--step best`, or branch off with `launch --from RUN:best` and a lower trainer.lr."
            )


def _of_validation_loss(rows: list[Row]) -> Iterator[str]:
    scored = [row for row in rows if row.get("val_loss") is not None]
    alike = [row for row in scored if row.get("validation_setup") == scored[-1].get("validation_setup")]
    if len(alike) >= 4:
        best, now = min(alike, key=lambda row: row["val_loss"]), min(row["val_loss"] for row in alike[-2:])
        if now > best["val_loss"] + max(0.05 * abs(best["val_loss"]), 0.01):
            yield (
                f"Validation loss has risen from {best['val_loss']:.3f} at step {best['step']:.0f} to {now:.3f}, as it "
                "does when a model overfits. Export with `--step best`, or train for fewer epochs."
            )


def _ends(steps: list[Row], key: str) -> tuple[float, float]:
    """The medians of a metric over the first steps and over the last, or 0 where it has none."""
    values = [row[key] for row in steps if row.get(key) is not None] or [0.0]
    return median(values[:WINDOW]), median(values[-WINDOW:])
