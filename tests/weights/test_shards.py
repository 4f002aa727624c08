"""A worker is sent only its shard of the model."""

import math
import os
import subprocess
import sys

import pytest
import torch

import families
import tiny
from jobs import SUPPORT, errors, metrics, succeed
from rig import PROMPT, serving
from slurm_rl.config.schema import GeneratorParallel
from slurm_rl.errors import PeerLost
from slurm_rl.models import FAMILIES, load_spec
from slurm_rl.models.layout import quantized
from slurm_rl.types import Sampling
from slurm_rl.weights import fp8
from slurm_rl.weights.shards import pack, shard_of, widened

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, vLLM has no FP32 kernels for these")


def described(family, **changes):
    defaults = dict(n_shared_experts=1, kv_lora_rank=128, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    defaults |= dict(norm_topk_prob=True, routed_scaling_factor=1.0)
    return FAMILIES[family](families.COMMON | defaults | families.SETTINGS[family] | changes)


def parts_of(wholes, shard):
    pieces = pack(wholes, shard).split([math.prod(cut.shape) for cut in shard.values()])
    return [(name, piece.view(cut.shape)) for (name, cut), piece in zip(shard.items(), pieces, strict=True)]


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen3", dict(tp=4, pp=3)), ("qwen3_moe", dict(tp=2)), ("deepseek_v3", dict(tp=4, ep=4, pp=2))],
)
def test_the_shards_add_up_to_the_model_and_overlap_little(family, sizes):
    spec, parallel = described(family), GeneratorParallel(**sizes)
    wholes = {name: torch.randn(shape) for name, shape in spec.tensors.items()}
    rebuilt, sent = {name: torch.full_like(one, torch.nan) for name, one in wholes.items()}, 0
    for position in range(parallel.tp * parallel.pp):
        parts = parts_of(wholes, shard := shard_of(spec, parallel, position))
        sent += sum(part.numel() for _, part in parts)
        for name, tensor in widened(parts, shard, marked=True):
            rebuilt[name] = rebuilt[name].where(tensor.isnan(), tensor)
    torch.testing.assert_close(rebuilt, wholes, atol=0, rtol=0)
    assert sent < 1.25 * sum(one.numel() for one in wholes.values())


def test_layers_and_experts_lie_where_vllm_puts_them():
    from vllm.distributed.utils import get_pp_indices
    from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map

    spec = described("qwen3_moe", num_hidden_layers=11, num_experts=8)
    for pp in range(1, 8):
        for position in range(4 * pp):
            names = [name.split(".") for name in shard_of(spec, GeneratorParallel(tp=4, ep=4, pp=pp), position)]
            layers, experts = get_pp_indices(11, position // 4, pp), determine_expert_map(4, position % 4, 8)[1]
            assert {int(name[2]) for name in names if "layers" in name} == set(range(*layers))
            assert {int(name[5]) for name in names if "experts" in name} == {at for at in range(8) if experts[at] >= 0}


@pytest.mark.parametrize("marked", [True, False])
def test_a_shard_is_quantised_as_it_would_be_within_the_whole(marked):
    spec = described("qwen3_moe", head_dim=128, hidden_size=192, moe_intermediate_size=512, num_hidden_layers=1)
    wholes, names = {name: torch.randn(shape) for name, shape in spec.tensors.items()}, quantized(spec)
    theirs = dict(fp8.with_scales(wholes.items(), names))
    for position in range(4):
        shard = shard_of(spec, GeneratorParallel(tp=4), position)
        ours = dict(widened(fp8.with_scales(parts_of(wholes, shard), names), shard, marked=marked))
        for name in [*names, *(f"{name}_scale_inv" for name in names)]:
            axis = int("o_proj" in name or "down_proj" in name)
            pieces, own = (2, position // 2) if "k_proj" in name or "v_proj" in name else (4, position)
            assert (ours[name].shape, ours[name].dtype) == (theirs[name].shape, theirs[name].dtype)
            got, wanted = (one[name].float().chunk(pieces, axis) for one in (ours, theirs))
            assert torch.equal(got[own], wanted[own]) and (not marked or got[own - 1].isnan().all())


@pytest.mark.engines
@pytest.mark.long
@on_cpu
@pytest.mark.parametrize(
    ("family", "tp", "pp", "most"),
    [
        ("qwen2", 2, 2, 0.26),  # tied, with biases
        ("llama", 4, 1, 0.32),  # two workers share each key-value head
        ("qwen3_moe", 1, 2, 0.51),
        ("qwen3_moe", 2, 1, 0.51),
        ("deepseek_v3", 2, 1, 0.55),
        ("qwen3_5_moe", 2, 1, 0.51),
    ],
)
def test_vllm_serves_the_weights_of_which_each_worker_got_its_shard(tmp_path, family, tp, pp, most):
    precision = "bf16" if "3_5" in family else "fp32"
    config = tiny.save_config(tmp_path, families.save(tmp_path / "model", family))
    whole = 4 * sum(map(math.prod, load_spec(tmp_path / "model").tensors.values()))
    sizes = f"gpus_per_node: {tp * pp}, parallel: {{tp: {tp}, pp: {pp}}}"
    with serving(config, [f"generator={{precision: {precision}, {sizes}}}"]) as rig:

        def replies():
            """Several: in BF16, one expert that is chosen otherwise moves all the rest of a reply."""
            found = (rig.wait(rig.replicas[0].generate(PROMPT, Sampling(24, 1.0, [], seed))) for seed in range(1, 9))
            return [(list(one.tokens), list(one.logprobs)) for one in found]

        fresh = replies()
        for seed in 1, 2:  # only the first sync is checked with NaN
            received = rig.sync(families.by_expert((model := families.model(family, seed)).state_dict()))
            gaps = [tiny.reply_logprobs(model, PROMPT, tokens) - torch.tensor(theirs) for tokens, theirs in replies()]
            gaps = torch.cat(gaps).abs()
            print(f"median gap {gaps.median():.4f}")
            assert gaps.max() < 1e-4 if precision == "fp32" else gaps.median() < 0.03
        rig.sync(families.by_expert(families.model(family).state_dict()))
        assert replies() == fresh
    print(family, tp, pp, [round(one / whole, 3) for one in received])
    assert max(received) < most * whole


@pytest.mark.engines
@pytest.mark.long
@on_cpu
def test_a_worker_that_holds_more_than_its_shard_says_so(tmp_path):
    config = tiny.save_config(tmp_path, families.save(tmp_path / "model", "llama"))
    overrides = ["generator={precision: fp32, gpus_per_node: 2, parallel: {pp: 2}}"]
    with pytest.raises(PeerLost), serving(config, overrides, {"VLLM_PP_LAYER_PARTITION": "3,1"}) as rig:
        rig.sync(families.model("llama"))
    (failure,) = rig.attempt.failures()
    assert "vLLM reads a part of model.layers.2." in failure.message and "weights.whole" in failure.message


@pytest.mark.engines
@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="its ranks are forked")
def test_the_ranks_of_a_stage_send_the_shards_between_them_and_outlive_a_broken_link(tmp_path):
    families.save(tmp_path / "model", "qwen3_moe")
    command = [sys.executable, SUPPORT / "shard_ranks.py", tmp_path]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=600)


@pytest.mark.engines
@pytest.mark.long
@on_cpu
@pytest.mark.parametrize(
    "overrides",
    [
        "trainer={gpus_per_node: 2, parallel: {pp: 2}}; generator.parallel.pp=2",  # some sync groups carry nothing
        "generator.parallel.tp=2; weights.whole=true",
    ],
    ids=["pipelines", "whole"],
)
def test_a_run_stays_in_step_with_a_replica_of_two_workers(config, run, overrides):
    succeed(config, "generator.gpus_per_node=2", "recovery.retries=0", *overrides.split("; "))
    assert len(errors(run)) == 4 and max(errors(run)) < 1.001 and metrics(run)[0]["grad_norm"] > 0
