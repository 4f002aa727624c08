"""What a trainer can do with a batch's finished groups, without changing the gradient."""

from typing import Literal

from slurm_rl.config.placement import place
from slurm_rl.config.schema import Config

Action = Literal["accumulate", "score"]


def early_work(config: Config) -> list[Action | None]:
    """For each update of a step, what is exact before the batch is complete: its gradient, or only its log-probs."""
    algorithm, epochs = config.algorithm, config.trainer.ppo_epochs
    if config.offline or config.rollout.replay or place(config).colocated or algorithm.critic or algorithm.advantage:
        return []
    # The batch's std can divide the gradient afterwards, unless the loss has a term that it does not divide.
    scalable = not (algorithm.scales_by_batch and algorithm.trains_every_sample)
    scored = algorithm.needs_reference or algorithm.max_logprob_error or epochs > 1
    first: Action | None = "accumulate" if scalable and epochs == 1 else "score" if scored else None
    return [first, *["score"] * (config.episodes_per_step // config.batch_size - 1)]  # type: ignore[list-item]
