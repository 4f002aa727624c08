"""The GPU's kernels for experts and the DeltaNet, against plain loops in FP32."""

import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import normalize

from slurm_rl.config.schema import Trainer, TrainerParallel
from slurm_rl.planner.sizes import known_spec
from slurm_rl.rundir.batch import Pack

pytestmark = [pytest.mark.engines, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def assert_near(ours, exact):
    assert (ours.float() - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("evenly_spaced", [True, False])
def test_grouped_products_add_each_experts_gradient_and_nothing_for_one_without_rows(evenly_spaced):
    from slurm_rl.trainer import experts

    torch.manual_seed(0)
    buffer = torch.randn(5, 2, 256, 128, device="cuda").bfloat16()
    totals, places = torch.ones_like(buffer, dtype=torch.float32), [0, 1, 2, 3] if evenly_spaced else [0, 1, 3, 4]
    weights, expected = [buffer[at, 1].requires_grad_() for at in places], totals.clone()
    for weight, at in zip(weights, places, strict=True):
        weight.main_grad = totals[at, 1]
    for counts in [300, 0, 1, 77], [0, 5, 129, 0]:
        torch.full((2**24,), torch.nan, device="cuda")  # so that memory which is left unwritten shows
        rows, grad = (torch.randn(sum(counts), width, device="cuda").bfloat16() for width in (128, 256))
        counts_E = torch.tensor(counts, device="cuda")
        output = experts._Grouped.apply(rows.requires_grad_(), (counts_E.cumsum(0).int(), counts_E), False, *weights)
        output.backward(grad)
        apart = list(zip(rows.float().split(counts), grad.float().split(counts), places, strict=True))
        assert_near(output, torch.cat([x @ buffer[at, 1].float().T for x, _, at in apart]))
        assert_near(rows.grad, torch.cat([g @ buffer[at, 1].float() for _, g, at in apart]))
        for x, g, at in apart:
            expected[at, 1] += g.T @ x.detach()
        for total, exact in zip(totals.flatten(0, 1), expected.flatten(0, 1), strict=True):
            assert_near(total, exact)


@pytest.fixture
def delta_rule(monkeypatch):
    monkeypatch.delitem(sys.modules, "fla")
    pytest.importorskip("fla")
    from slurm_rl.trainer import delta_rule

    return delta_rule


def test_the_delta_rules_kernels_follow_its_recurrence(delta_rule):
    def recurrence(q, k, v, decay, write, _starts):
        q, k, outputs = *(one.float().repeat_interleave(4, 1) for one in (q, k)), []
        for at in range(len(q)):
            if at in starts:
                state = q.new_zeros(64, 128, 128)
            state = state * decay[at, :, None, None].exp()
            new = write[at, :, None] * (v[at] - torch.einsum("hk,hkv->hv", k[at], state))
            state = state + k[at, :, :, None] * new[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q[at], state) / 128**0.5)
        return torch.stack(outputs)

    def results(rule):
        output = rule(*inputs, (starts.cuda(), starts)).float()
        return [output, *(one.float() for one in torch.autograd.grad(output, inputs, grad))]

    assert delta_rule.fastest(16, 64, 128, 128) is delta_rule.in_kernels
    torch.manual_seed(1)
    starts = torch.tensor([0, 130, 131, 195, 240])
    q, k, v, grad = (torch.randn(240, heads, 128, device="cuda") for heads in (16, 16, 64, 64))
    inputs = [normalize(q, dim=-1).bfloat16(), normalize(k, dim=-1).bfloat16(), v.bfloat16()]
    inputs = [one.requires_grad_() for one in (*inputs, -(torch.rand(240, 64).cuda() ** 4), torch.rand(240, 64).cuda())]
    for exact, *ours in zip(*map(results, (recurrence, delta_rule.in_kernels, delta_rule.in_torch)), strict=True):
        for one in ours:
            assert_near(one, exact)


def test_a_delta_net_with_shared_prompts_has_the_gradients_that_it_has_in_plain_torch(delta_rule, request):
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    from slurm_rl.trainer.delta_net import DeltaNet
    from slurm_rl.trainer.model import transformer_config
    from slurm_rl.trainer.packing import Packing
    from slurm_rl.trainer.ranks import start_ranks

    def results():
        for one in layer.parameters():
            one.main_grad, one.grad, hidden.grad = torch.zeros_like(one, dtype=torch.float32), None, None
        (output := layer(hidden, packing)[0]).backward(grad)
        found = [one.main_grad if one.grad is None else one.grad for one in layer.parameters()]
        return [one.float() for one in (output, hidden.grad, *found)]

    ranks = start_ranks(dist.HashStore(), 0, 1, 0, TrainerParallel(), 60)
    request.addfinalizer(dist.destroy_process_group)
    request.addfinalizer(parallel_state.destroy_model_parallel)
    config = transformer_config(known_spec("Qwen3.5-397B-A17B"), Trainer(), ranks)
    layer = DeltaNet(config, ColumnParallelLinear, RowParallelLinear, ProcessGroupCollection.use_mpu_process_groups())
    torch.manual_seed(0)
    for one in layer.parameters():
        one.detach().normal_(0, 0.02 if one.ndim == 2 else 0.5)
    tokens = np.concatenate([np.arange(300), np.arange(100), np.arange(400, 633), [7, 8]])
    packing = Packing.of(Pack(np.array([300, 333, 2]), tokens, tokens > 0, 0.0 * tokens, 0.0 * tokens), ranks, [])
    hidden, grad = torch.randn(2, 535, 1, config.hidden_size, device="cuda").bfloat16()
    hidden = hidden.clone().requires_grad_()
    assert layer._rule is delta_rule.in_kernels
    fast, layer._rule = results(), delta_rule.in_torch
    with torch.compiler.set_stance("force_eager"):
        for ours, plain in zip(fast, results(), strict=True):
            assert plain.norm() > 0 and (ours - plain).norm() < 0.03 * plain.norm()


def test_kernels_whose_gradient_is_wrong_are_not_taken(delta_rule, monkeypatch, caplog):
    def wrong(q, k, v, decay, *more):
        return delta_rule.in_torch(q, k, v, decay + 0.05 * (decay - decay.detach()), *more)

    monkeypatch.setattr(delta_rule, "in_kernels", wrong)
    assert delta_rule.fastest.__wrapped__(2, 4, 64, 64) is delta_rule.in_torch and "is off by" in caplog.text
