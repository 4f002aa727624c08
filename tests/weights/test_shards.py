"""A worker is sent only its shard of the model."""

import math
import os
import re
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
from slurm_rl.weights.plan import plan_buckets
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


@pytest.mark.parametrize(("limit", "spread", "count"), [(1, 1, 8), (150_000, 1, 3), (100_000, 2, 2), (10**9, 1, 1)])
def test_a_layers_experts_travel_in_few_buckets_that_unpack_as_stacks(limit, spread, count):
    spec = described("deepseek_v3")
    plan, wholes = plan_buckets(spec, 2, limit, (), spread), {n: torch.randn(size) for n, size in spec.tensors.items()}
    assert sorted(name for bucket in plan for name in bucket.tensors) == sorted(wholes)
    assert all((".experts." in name) == bool(bucket.per_expert) for bucket in plan for name in bucket.tensors)
    own = [bucket for bucket in plan if bucket.per_expert]
    assert len(own) == 2 * count
    shard = shard_of(spec, GeneratorParallel(tp=2), 1)
    names = [list(own[0].tensors)[at::3] for at in range(3)]
    stacks = {one[0]: torch.stack([wholes[name] for name in one]) for one in names}
    assert {name: one.shape for name, one in stacks.items()} == own[0].stacks
    assert torch.equal(pack(stacks, shard), pack({name: wholes[name] for name in own[0].tensors}, shard))
    for ours, theirs in zip(fp8.quantize(stacks[names[0][0]]), fp8.quantize(wholes[names[0][-1]]), strict=True):
        assert torch.equal(ours[-1].float(), theirs.float())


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


MIXTURES = [*families.SPARSE, *families.FURTHER_SPARSE]
if torch.cuda.is_available():
    STACKED = [(family, "bf16", 1) for family in MIXTURES] + [("qwen3_moe", "fp8", 1), ("deepseek_v3", "fp8", 1)]
else:  # vLLM has no experts without a gate there, and runs a DeltaNet only in BF16
    STACKED = [(one, "bf16" if "3_5" in one else "fp32", 1) for one in MIXTURES if one != "nemotron_h_moe"]
    STACKED += [("qwen3_moe", "fp32", 2), ("gpt_oss", "fp32", 2)]


@pytest.mark.engines
@pytest.mark.long
@pytest.mark.parametrize(("family", "precision", "tp"), STACKED)
def test_stacks_of_experts_land_where_vllms_loaders_put_each_expert(tmp_path, monkeypatch, family, precision, tp):
    monkeypatch.setenv("NCCL_HOSTID", "sender")
    config = tiny.save_config(tmp_path, families.save(tmp_path / "model", family))
    overrides = [f"generator={{precision: {precision}, gpus_per_node: {tp}, parallel: {{tp: {tp}}}}}"]
    overrides += ["generator.vllm={enforce_eager: true, gpu_memory_utilization: 0.02, max_num_seqs: 8}"]
    with serving(config, overrides, bucket_elements=150_000) as rig:
        assert any(len(bucket.tensors) > bucket.per_expert > 0 for bucket in rig.plan)
        replies = []
        for seed in 1, 2, 1:  # only the first sync goes through the loaders
            rig.sync(families.as_sent(family, (model := families.model(family, seed)).state_dict()))
            found = [rig.wait(rig.replicas[0].generate(PROMPT, Sampling(12, 1.0, [], at))) for at in range(1, 5)]
            replies.append([(list(one.tokens), list(one.logprobs)) for one in found])
            gaps = [tiny.reply_logprobs(model, PROMPT, tokens) - torch.tensor(own) for tokens, own in replies[-1]]
            gaps = torch.cat(gaps).abs()
            assert gaps.max() < 1e-4 if precision == "fp32" else gaps.median() < (0.1 if precision == "fp8" else 0.03)
    assert replies[0] == replies[2]
    slow = re.findall(r"one expert at a time, such as (\S+)", rig.run.log("generator-0").read_text())
    assert [name.split(".", 6)[-1] for name in slow] == ["down_proj.bias"] * (family == "gpt_oss") * (tp - 1)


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
def test_the_ranks_of_a_stage_send_or_hand_over_the_shards_and_outlive_a_broken_link(tmp_path):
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
