"""What only a GPU can show: BF16 and FP8 kernels, CUDA graphs, and NCCL sync groups that break and form again."""

import functools
import importlib.util
import random
import signal

import pytest
import torch

import families
import tiny
from jobs import command, errors, launched, metrics, processes, succeed, until, until_training, with_fault
from rig import PROMPT, serving
from slurm_rl.rundir.run import RunDir
from slurm_rl.types import Filtered, Sampling
from slurm_rl.weights.fp8 import dequantize

pytestmark = [pytest.mark.engines, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("update", ["drain", "keep_cache", "recompute"])
def test_weights_reach_running_requests_and_replicas_that_were_lost(config, run, update):
    overrides = ["steps=100000", "model.max_seq_len=256", "rollout.max_new_tokens=240", "trainer.lr=2e-5"]
    overrides += ["rollout.max_age=2", "algorithm.mismatch=plain", f"rollout.weight_update={update}"]
    overrides += ["trainer.micro_batch_tokens=16384", "generator.gpus_per_node=2", "timeouts.sync_s=20"]
    overrides += ["weights.ipc=false"]  # as between nodes

    def until_replicas(count):
        seen = len(metrics(run))
        until(lambda: [row["replicas"] for row in metrics(run)[seen:][-3:]] == [count] * 3, 240)

    with launched(config, *overrides, *with_fault("dies-in-sync")) as waiting:
        until_training(run, waiting)
        until(lambda: len(metrics(run)) >= 10, 120)
        (run / "cue").write_text(str(signal.SIGSTOP if update == "recompute" else signal.SIGKILL))
        (run / "cue").rename(run / "die-in-the-next-sync")
        until_replicas(1)
        until_replicas(2)
        assert command("stop", run).returncode == 0 and waiting.wait(60) == 0
    rows = metrics(run)
    assert "starts over" in RunDir(run).log("coordinator").read_text()
    in_flight = sum(row["groups_in_flight"] > 0 for row in rows)
    print(f"{update}: {len(rows)} syncs, {in_flight} with requests in flight, error at most {max(errors(run)):.4f}")
    assert max(errors(run)) < 1.1 and in_flight >= 3 and sum(row["grad_norm"] > 0 for row in rows) >= 3
    assert len(RunDir(run).attempts()) == 1 and RunDir(run).checkpoints.steps()[-1] == len(rows)
    assert RunDir(run).attempts()[0].losses() == {("generator-1", 0)} and not processes(run)
    assert not any("Received a dump signal" in log.read_text() for log in RunDir(run).logs.glob("*.log"))


# Graphs hold the weights' addresses, which a sync must keep. Compiling them first would only take longer.
GRAPHS = (
    "{max_num_seqs: 64, gpu_memory_utilization: 0.05, compilation_config: {mode: 0, cudagraph_mode: FULL_DECODE_ONLY}}"
)
COLOCATED = f"placement=colocated generator.vllm.kv_cache_memory_bytes={2**31}"
FEATURES = {
    "llama-offload": "trainer.offload_optimizer=true",
    "llama-colocated": COLOCATED,
    "deepseek_v3-colocated": COLOCATED,
    "qwen3_5_moe-colocated": COLOCATED,
    "qwen3_moe-colocated-fp8": f"{COLOCATED} generator.precision=fp8",
    "llama-fp8": "generator.precision=fp8",
    "llama-fp8-cache": "generator.precision=fp8 generator.vllm.kv_cache_dtype=fp8",
    "llama-wide-fp8": "generator.precision=fp8 trainer.precision=fp8 trainer.lr=2e-4",
    "qwen2-lora": "trainer.lora.rank=8 trainer.lr=3e-3",
    "qwen3-tp": "trainer.gpus_per_node=2 trainer.parallel.tp=2",
    "qwen3_moe-ep": "trainer.gpus_per_node=2 trainer.parallel.ep=2 trainer.recompute_activations=2",
    "qwen3_moe-fp8": "generator.precision=fp8",
    "qwen3_moe-replay": "trainer.router.replay=true",
    "deepseek_v3-plain": "trainer.recompute_activations=true",
    "deepseek_v3-fp8": "generator.precision=fp8",
    "mistral-plain": "",
    "gemma3_text-plain": "",
    "nemotron-plain": "",
    "qwen3_5-plain": "",
    "qwen3_5_moe-plain": "",
    "qwen3_5-heads": "",
    **{f"{family}-further": "" for family in families.FURTHER},
}


@pytest.mark.parametrize("case", FEATURES)
def test_a_family_trains_in_step_with_its_replica(config, run, tmp_path, case):
    changes = {"global_head_dim": 512, "head_dim": 256} if "gemma4" in case else families.WIDE if "wide" in case else {}
    if "heads" in case:  # those of the largest Qwen3.5
        changes = dict(
            linear_num_key_heads=16, linear_num_value_heads=64, linear_key_head_dim=128, linear_value_head_dim=128
        )
    model = families.save(tmp_path / "model", case.split("-")[0], **changes)
    if "gpt_oss" in case:
        families.store_in_mxfp4(model)
    overrides = [f"model.name={model}", "steps=5", "rollout.max_new_tokens=12", "trainer.micro_batch_tokens=4096"]
    overrides += [f"generator.vllm={GRAPHS}", "weights.bucket_mb=1", "recovery.retries=0", "timeouts.step_s=600"]
    succeed(config, *overrides, *FEATURES[case].split())
    print(f"{case}: errors", *(f"{one:.4f}" for one in errors(run)), f"kl {metrics(run)[-1]['kl']:.3f}")
    assert len(errors(run)) == 5 and max(errors(run)) < 1.1
    assert metrics(run)[-1]["kl"] > 0.02  # so far from the first weights, a sync that did nothing would show
    assert "heads" not in case or "DeltaNet is slower" not in RunDir(run).log("trainer-0").read_text()


@pytest.mark.parametrize("layout", ["", "trainer.gpus_per_node=2 trainer.parallel.tp=2"])
def test_a_trainer_whose_gpu_fills_up_steps_down_and_loses_no_step(config, run, tmp_path, layout):
    model = families.save(tmp_path / "model", "llama", **families.WIDE)
    overrides = [f"model.name={model}", "steps=4", "model.max_seq_len=256", "rollout.max_new_tokens=240"]
    overrides += ["rollout.prompts_per_step=32", "rollout.samples_per_prompt=32", "trainer.micro_batch_tokens=null"]
    overrides += [f"generator.vllm={GRAPHS}", "recovery.retries=0", "trainer.lr=1e-5", *layout.split()]
    overrides += [f"generator.vllm.kv_cache_memory_bytes={2**31}", "generator.vllm.max_num_seqs=512"]
    succeed(config, *overrides, *with_fault("gpu-fills-up"))
    sizes = [row["micro_batch_tokens"] for row in metrics(run)]
    print(sizes)
    assert len(sizes) == 4 and sizes[0] > sizes[1] >= sizes[3] >= sizes[0] / 8 and max(errors(run)) < 1.1
    assert len(RunDir(run).attempts()) == 1 and "repeating with" in RunDir(run).log("trainer-0").read_text()


def test_no_default_leads_vllm_to_flashinfer(config, run, tmp_path):
    if not importlib.util.find_spec("flashinfer") or torch.cuda.get_device_capability() >= (10, 0):
        pytest.skip("needs FlashInfer, and a card on which vLLM can do without it")
    model = families.save(tmp_path / "model", "qwen3_5_moe")
    overrides = [f"model.name={model}", "steps=2", f"generator.vllm={GRAPHS}", "recovery.retries=0"]
    succeed(config, *overrides, *with_fault("lists-imports"))
    imported = (RunDir(run).attempts()[0].path / "imports").read_text().split()
    assert "vllm.v1.worker.gpu_worker" in imported and "flashinfer" not in imported and max(errors(run)) < 1.1


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral"])  # with a tied head; with a window
def test_decode_graphs_sample_what_vllms_own_steps_do(tmp_path, monkeypatch, family):
    """A filter that lets all tokens pass takes a request off our graphs. The cache is so small that some are
    preempted, and some prompts are computed in pieces."""
    monkeypatch.setenv("NCCL_HOSTID", "sender")
    config, rng = tiny.save_config(tmp_path, families.save(tmp_path / "model", family)), random.Random(0)
    overrides = [f"generator.vllm={GRAPHS}", "generator.vllm.num_gpu_blocks_override=60"]
    overrides += ["generator.vllm.max_num_batched_tokens=256"]
    prompts = [rng.choices(range(tiny.VOCAB), k=rng.randint(1, 100)) for _ in range(12)] * 4
    plain = [Sampling(rng.randint(1, 150), rng.choice([1.0, 1.0, 0.7]), [5], seed) for seed in range(len(prompts))]
    with serving(config, overrides + with_fault("count-decode-graphs")) as rig:

        def replies(samplings):
            counted = rig.attempt.path / "decode-graphs"
            counted.write_text("")
            return rig.all(map(rig.replicas[0].generate, prompts, samplings)), len(counted.read_text())

        for seed in 1, 2:
            rig.sync((model := families.model(family, seed)).state_dict())
            (ours, steady), (theirs, none) = replies(plain), replies(Filtered(**vars(one)) for one in plain)
            assert steady > 100 and none == 0
            gaps = [
                tiny.reply_logprobs(model, prompt, list(reply.tokens), one.temperature) - torch.tensor(reply.logprobs)
                for prompt, one, reply in zip(prompts, plain, ours, strict=True)
            ]
            same = [(one, other) for one, other in zip(ours, theirs, strict=True) if one.tokens == other.tokens]
            print(f"{steady} steady steps, {len(same)} equal replies, gap at most {torch.cat(gaps).abs().max():.4f}")
            assert torch.cat(gaps).abs().max() < 0.1 and len(same) >= 0.6 * len(prompts)  # a batch's size moves bits
            assert all(one.logprobs == pytest.approx(other.logprobs, abs=0.05) for one, other in same)
        assert rig.wait(rig.counter("num_preemptions")) > 0


@pytest.mark.parametrize(("ep", "precision"), [(2, "bf16"), (2, "fp8"), (1, "fp8")])
def test_a_replica_spreads_its_experts_over_two_nodes(tmp_path, monkeypatch, ep, precision):
    monkeypatch.setenv("NCCL_HOSTID", "sender")
    wider = dict(head_dim=128, moe_intermediate_size=256) if precision == "fp8" else {}  # whole blocks for each worker
    config = tiny.save_config(tmp_path, families.save(tmp_path / "model", "qwen3_moe", **wider))
    overrides = ["launcher=slurm", "launcher.gpus_per_node=0", "generator={nodes: 2, parallel: {tp: 2}}"]
    overrides += [f"generator.parallel.ep={ep}", f"generator.precision={precision}"]
    overrides += ["generator.vllm={enforce_eager: true, gpu_memory_utilization: 0.05}"]
    with serving(config, overrides, {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}) as rig:  # the nodes share a GPU
        for seed in 1, 2:
            model = families.model("qwen3_moe", seed, **wider)
            assert max(rig.sync(families.by_expert(model.state_dict()))) < 0.51 * 4 * model.num_parameters()
            (reply,) = rig.all([rig.replicas[0].generate(PROMPT, Sampling(24, 1.0, [], seed=1))])
            gaps = (tiny.reply_logprobs(model, PROMPT, list(reply.tokens)) - torch.tensor(reply.logprobs)).abs()
            print(f"median gap {gaps.median():.4f}")
            assert gaps.median() < (0.1 if precision == "fp8" else 0.02)


on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs an H100 or H200"
)


@on_hopper
@pytest.mark.parametrize(
    ("size", "ratio", "window"),
    [(64, 4, None), (128, 4, None), (128, 7, None), (192, 1, None), (256, 8, None), (128, 4, 100), (256, 4, 512)],
)
def test_flash_attention_4_is_as_close_to_fp32_as_torchs_kernel(size, ratio, window):
    from slurm_rl.trainer import flash

    def plain(q, k, v, _bounds, scale, window):
        k, v = (one.float().repeat_interleave(ratio, 1).split(keys) for one in (k, v))
        outputs = []
        for q_QHD, k_KHD, v_KHD in zip(q.float().split(queries), k, v, strict=True):
            scores = torch.einsum("qhd,khd->hqk", q_QHD, k_KHD) * scale
            seen = torch.ones_like(scores[0], dtype=torch.bool).tril(len(k_KHD) - len(q_QHD))
            seen = seen.triu(len(k_KHD) - len(q_QHD) + 1 - window) if window else seen
            outputs.append(torch.einsum("hqk,khd->qhd", scores.where(seen, -torch.inf).softmax(-1), v_KHD))
        return torch.cat(outputs)

    def results(kernel):
        output = kernel(q, *kv.chunk(2, dim=1), (*starts, max(queries), max(keys)), 0.11, window).float()
        return [output, *(one.float() for one in torch.autograd.grad(output, [q, kv], grad))]

    assert flash.fastest(size, ratio, bool(window)) is flash.version_4
    torch.manual_seed(0)
    mixed, many = ([700, 1, 64, 129, 5, 1500], [700, 128, 191, 256, 5, 1627]), ([9, 1, 40] * 33, [9, 8, 47] * 33)
    for queries, keys in ([2], [2]), ([3000], [3000]), mixed, many:
        starts = (torch.tensor([0, *one], device="cuda").cumsum(0).int() for one in (queries, keys))
        starts, shapes = list(starts), [(sum(queries), 2 * ratio, size), (sum(keys), 4, size)]
        q, kv = (torch.randn(one, device="cuda", dtype=torch.bfloat16, requires_grad=True) for one in shapes)
        grad = torch.randn_like(q).float()
        for exact, old, new in zip(*map(results, (plain, flash.version_2, flash.version_4)), strict=True):
            assert (new - exact).norm() <= 2 * (old - exact).norm() + 1e-3 * exact.norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("kernel", "window"), [("version_2", None), ("version_2", 100), ("fastest", None), ("fastest", 100), ("wide", None)]
)
def test_further_attention_with_sinks_or_wide_heads_is_close_to_fp32(kernel, window):
    from slurm_rl.trainer import flash

    def plain():
        outputs, (k, v) = [], (one.float().repeat_interleave(8, 1).split(keys) for one in kv.chunk(2, dim=1))
        for q_QHD, k_KHD, v_KHD in zip(q.float().split(queries), k, v, strict=True):
            scores, shared = torch.einsum("qhd,khd->hqk", q_QHD, k_KHD) * scale, len(k_KHD) - len(q_QHD)
            seen = torch.ones_like(scores[0], dtype=torch.bool).tril(shared).triu(shared + 1 - (window or 10_000))
            sink = (sinks.float() - 1e4 * wide)[:, None, None].expand(-1, len(q_QHD), 1)
            weights = torch.cat([scores.where(seen, -torch.inf), sink], dim=2).softmax(-1)[..., :-1]
            outputs.append(torch.einsum("hqk,khd->qhd", weights, v_KHD))
        return torch.cat(outputs)

    def ours():
        k, v = kv.chunk(2, dim=1)
        if wide:
            apart = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
            return torch.cat([flash.wide_heads(*one, scale) for one in apart])
        chosen = flash.fastest(size, 8, bool(window), True) if kernel == "fastest" else flash.version_2
        print(chosen.__name__)
        starts = (torch.tensor([0, *one], device="cuda").cumsum(0).int() for one in (queries, keys))
        return chosen(q, k, v, (*starts, max(queries), max(keys)), scale, window, sinks)

    torch.manual_seed(0)
    queries, keys, wide = [700, 1, 64, 129, 5, 1500], [700, 128, 191, 256, 5, 1627], kernel == "wide"
    size, scale = (512, 0.04) if wide else (64, 0.11)
    shapes = (sum(queries), 16, size), (sum(keys), 4, size)
    q, kv = (torch.randn(one, device="cuda", dtype=torch.bfloat16, requires_grad=True) for one in shapes)
    sinks, grad = torch.linspace(-1, 6, 16, device="cuda").bfloat16().requires_grad_(), torch.randn_like(q).float()
    exact, found = (
        [one, *torch.autograd.grad(one, [q, kv, sinks][: 3 - wide], grad)] for one in (plain(), ours().float())
    )
    for theirs, one in zip(exact, found, strict=True):
        assert (one.float() - theirs).norm() < 0.02 * theirs.float().norm()


@on_hopper
def test_a_kernel_whose_gradient_is_wrong_is_not_taken(monkeypatch, caplog):
    from slurm_rl.trainer import flash

    monkeypatch.setattr(flash, "version_4", lambda q, k, v, *more: flash.version_2(q, k.detach(), v, *more))
    assert flash.fastest.__wrapped__(64, 2) is flash.version_2 and "failed its trial" in caplog.text


@on_hopper
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_in_fp8_is_the_exact_one_of_its_rounded_factors(transposed):
    from slurm_rl.trainer import fp8

    torch.manual_seed(0)
    weight = torch.randn(1536, 1024) * 4 ** torch.randn(12, 8).repeat_interleave(128, 0).repeat_interleave(128, 1)
    weight, blocks = weight.bfloat16(), functools.partial(fp8._blocks, transposed=transposed)
    for rows in 16, 1008:
        x = torch.randn(rows, weight.shape[not transposed] // 128, 128)
        x = (1e-9 * x * 4 ** torch.randn(*x.shape[:2], 1)).flatten(1).bfloat16()
        x[3] = 0
        small, scales = fp8._stretches(x.cuda())
        factors = (
            (small.float() * scales.T.repeat_interleave(128, 1)).cpu(),
            dequantize(*(one.cpu() for one in blocks(weight.cuda()))),
        )
        for rounded, whole in zip(factors, (x, weight.T if transposed else weight), strict=True):
            assert ((rounded - whole).norm(dim=1) <= whole.float().norm(dim=1) / 16).all()  # half of E4M3's step
        ours, exact = fp8._product(x.cuda(), *blocks(weight.cuda())).cpu(), factors[0].double() @ factors[1].double().T
        assert ((ours - exact).norm(dim=1) <= 2**-8 * exact.norm(dim=1)).all()  # half of BF16's
        x[5, 7] = torch.nan
        assert fp8._product(x.cuda(), *blocks(weight.cuda())).isnan().any(1).nonzero().tolist() == [[5]]
