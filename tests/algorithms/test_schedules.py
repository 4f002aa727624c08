"""Learning-rate schedules against those of transformers, and confidence intervals against SciPy's and by simulation."""

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

from slurm_rl.algorithms.intervals import mean_interval
from slurm_rl.algorithms.schedules import learning_rate, policy_rate
from slurm_rl.config import load_config
from slurm_rl.config.schema import Trainer

THEIRS = {
    "linear": lambda adam: transformers.get_polynomial_decay_schedule_with_warmup(adam, 4, 20, lr_end=0.1),
    "cosine": lambda adam: transformers.get_scheduler("cosine_with_min_lr", adam, 4, 20, {"min_lr": 0.1}),
    "wsd": lambda adam: transformers.get_wsd_schedule(adam, 4, 5, 20, decay_type="linear", min_lr_ratio=0.05),
}


@pytest.mark.parametrize("kind", THEIRS)
def test_after_its_warm_up_a_schedule_is_that_of_transformers_and_then_stays(kind):
    settings = Trainer(lr=2.0, min_lr=0.1, warmup_steps=4, lr_schedule=kind, schedule_steps=20, decay_steps=5)
    schedule = THEIRS[kind](torch.optim.SGD([torch.zeros(1)], lr=2.0))
    theirs = [2 * schedule.lr_lambdas[0](done) for done in range(4, 21)]
    ours = [learning_rate(step, settings) for step in range(1, 25)]
    assert ours == pytest.approx([0.2, 0.65, 1.1, 1.55, *theirs, 0.1, 0.1, 0.1])


@pytest.mark.parametrize("kind", THEIRS)
def test_the_policys_schedule_begins_after_the_critics_warm_up_and_ends_with_the_run(kind):
    own = f"trainer={{lr: 2, min_lr: 0.1, warmup_steps: 4, lr_schedule: {kind}{', decay_steps: 5' * (kind == 'wsd')}}}"
    common = ["model.name=a/b", "data.train=c/d", "steps=26", "algorithm.critic.warmup_steps=6"]
    config, schedule = load_config("base/ppo", [*common, own]), THEIRS[kind](torch.optim.SGD([torch.zeros(1)], lr=2.0))
    ours = [policy_rate(step, config) for step in range(1, 27)]
    assert ours[:6] == [None] * 6
    assert ours[6:] == pytest.approx([0.2, 0.65, 1.1, 1.55, *(2 * schedule.lr_lambdas[0](at) for at in range(4, 20))])


@pytest.mark.parametrize("right", [0, 3, 20])
def test_the_interval_of_right_and_wrong_answers_is_wilsons(right):
    theirs = scipy.stats.binomtest(right, 20).proportion_ci(method="wilson")
    assert mean_interval([1.0] * right + [0.0] * (20 - right)) == pytest.approx(tuple(theirs), abs=1e-6)


@pytest.mark.parametrize("scale", [1, 5])
def test_the_interval_covers_the_true_mean_where_prompts_differ_in_difficulty(scale):
    rng = np.random.default_rng(0)
    means = scale * rng.binomial(8, rng.beta(0.5, 1.5, (1000, 60))) / 8
    covered = [low < scale / 4 < high for low, high in (mean_interval(one.tolist()) for one in means)]
    assert 0.925 < np.mean(covered) < 0.975
