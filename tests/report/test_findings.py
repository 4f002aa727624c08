"""What `status` and the report say of a run's metrics."""

import pytest

from slurm_rl.report.findings import findings

HEALTHY = dict(reward=0.5, truncated_fraction=0.1, zero_std_fraction=0.4, approx_entropy=0.6, val_reward=0.5)
HEALTHY |= dict(token_mult_prob_error=1.02, reward_failures=0, skipped_updates=0)


def run(**last):
    return [{"step": step} | HEALTHY | (last if step > 6 else {}) for step in range(1, 13)]


@pytest.mark.parametrize(
    ("last", "said", "remedy"),
    [
        ({"truncated_fraction": 0.7}, "Most replies are truncated: 70%", "rollout.max_new_tokens"),
        ({"zero_std_fraction": 0.95}, "in 95% of the groups", "data.skip_solved"),
        ({"approx_entropy": 0.03}, "collapsed, from 0.6 to 0.03", "algorithm.entropy_coef"),
        ({"token_mult_prob_error": 1.2}, "rising, from 1.020 to 1.200", "rollout.max_age"),
        ({"reward_failures": 7}, "fails on about 7 replies", "--failed"),
        ({"skipped_updates": 1}, "not finite in 5", "trainer.lr"),
        ({"reward": 0, "value_loss": 0}, "Every reward is 0", "slurm-rl rollouts"),
        ({"val_reward": 0.2}, "fallen from 0.500 at step 1 to 0.200", "--from RUN:best"),
    ],
)
def test_each_trouble_is_named_alone_with_what_to_try(last, said, remedy):
    (found,) = findings(run(**last))
    assert said in found and remedy in found


def test_a_healthy_run_one_bad_step_and_a_run_without_steps_have_no_findings():
    spiked = run(approx_entropy=0.3)
    spiked[-1] |= {"token_mult_prob_error": 50, "truncated_fraction": 1, "approx_entropy": None}
    assert findings(run()) == findings(spiked) == findings([{"step": 0, "val_reward": 0.1}]) == findings([]) == []
