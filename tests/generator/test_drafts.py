"""Speculative decoding on a real replica. transformers says what the policy would have sampled."""

import random

import pytest
import torch

import drafts
import families
import tiny
from jobs import errors, metrics, succeed, with_fault
from rig import serving
from slurm_rl.config import load_config
from slurm_rl.coordinator.pool import Pool
from slurm_rl.errors import InputError
from slurm_rl.preflight import prepare
from slurm_rl.supervisor.environment import SHARED_GPU
from slurm_rl.types import Filtered, Sampling

GPU = torch.cuda.is_available()
CONTEXT, TOP_P = 96 if GPU else 56, 0.9
GRAPHS = "{mode: 0, cudagraph_mode: FULL_DECODE_ONLY, cudagraph_capture_sizes: [4, 8, 16, 24, 48]}"
SMALL = f"{{max_num_seqs: 32, gpu_memory_utilization: 0.02, compilation_config: {GRAPHS}}}"
on_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def drafting(folder, family):
    """A config, and the overrides that give it a draft."""
    config = tiny.save_config(folder, drafts.save_policy(folder / "model", family))
    named = [f"generator.draft.name={drafts.save_eagle3(folder / 'draft')}"] if family == "llama" else []
    vllm = [f"generator.vllm={SMALL}", f"generator.vllm.kv_cache_memory_bytes={2**29}"] * GPU
    vllm += ["generator.vllm.compilation_config={mode: 3, cudagraph_mode: FULL_AND_PIECEWISE}"] * (GPU and bool(named))
    return config, ["generator.draft.max_requests=12", "launcher.env.OMP_NUM_THREADS=1", *named, *vllm]


def distributions(model, prompt, reply, sampling):
    """The log-probs of all tokens at each of the reply's places."""
    logits = model(torch.tensor([prompt + list(reply.tokens)])).logits[0, len(prompt) - 1 : -1] / sampling.temperature
    if isinstance(sampling, Filtered):
        ordered, order = logits.softmax(-1).sort(descending=True)
        beyond = ordered.cumsum(-1) - ordered >= TOP_P
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits.log_softmax(-1)


def seeded_tokens(logprobs, first, seed):
    """What vLLM's sampler makes of these distributions and this seed, with no draft."""
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    positions, one = torch.arange(first, first + len(logprobs)).cuda(), torch.ones(1).cuda()
    return gumbel_sample(logprobs.cuda(), 0 * positions, one, (seed * one).long(), positions, False).cpu()


CASES = [
    *(
        pytest.param(family, marks=pytest.mark.long)
        for family in ("llama", "glm4_moe", "deepseek_v3", "qwen3_5", "qwen3_5_moe")
    ),
    *(pytest.param(f"{family}-fp8", marks=on_gpu) for family in ("llama", "deepseek_v3", "qwen3_5_moe")),
]


@pytest.mark.engines
@pytest.mark.parametrize("case", CASES)
def test_a_draft_follows_each_sync_and_leaves_the_samples_those_of_the_policy(tmp_path, monkeypatch, case):
    """The replica starts with dummy weights, and on a GPU sleeps. Its requests are first too many for a draft."""
    for name, value in (SHARED_GPU | {"NCCL_HOSTID": "sender"}).items():  # both ends of a link must agree
        monkeypatch.setenv(name, value)
    (family, *fp8), rng = case.split("-"), random.Random(0)
    config, overrides = drafting(tmp_path, family)
    overrides += [f"model.max_seq_len={CONTEXT}", "generator.vllm.load_format=dummy"]
    overrides += ["generator.precision=fp8"] * len(fp8) + with_fault("sleeps-when-split") * GPU
    prompts = [rng.choices(range(tiny.VOCAB), k=rng.randint(2, 40)) for _ in range(6)] * 4
    lengths = [CONTEXT - len(prompt) if at % 2 else rng.randint(1, CONTEXT - 40) for at, prompt in enumerate(prompts)]
    with serving(config, overrides) as rig:
        replica, surprises, variance = rig.replicas[0], 0.0, 0.0
        replica._timeout_s = 600  # kernels are compiled as they are needed, and a CPU is slow
        for seed, kind in (1, Sampling), (2, Filtered), (3, Sampling):
            model, filters = drafts.policy(family, seed), {"top_p": TOP_P} if kind is Filtered else {}
            if GPU:
                rig.wait(replica.sleep())
                rig.wait(replica.wake(cache=False))
            rig.sync(families.as_sent(family, model.state_dict()))
            rig.wait(replica.wake(cache=True))
            samplings = [kind(most, rng.choice([1, 0.7]), [], rng.getrandbits(20), **filters) for most in lengths]
            replies, gaps, same = rig.all(map(replica.generate, prompts, samplings)), [], []
            for prompt, reply, sampling in zip(prompts, replies, samplings, strict=True):
                assert len(reply.tokens) == sampling.max_tokens or reply.tokens[-1] == tiny.EOS
                logprobs, tokens = distributions(model, prompt, reply, sampling), torch.tensor(reply.tokens)
                theirs = logprobs[range(len(tokens)), tokens]
                gaps.append((theirs - torch.tensor(reply.logprobs)).abs())
                same += [seeded_tokens(logprobs, len(prompt) - 1, sampling.seed) == tokens] if GPU else []
                known = logprobs.nan_to_num(neginf=0)
                mean = (logprobs.exp() * known).sum(-1)  # too many accepted tokens would raise the log-probs above it
                surprises += (theirs - mean).nan_to_num(neginf=0).sum().item()
                variance += ((logprobs.exp() * known**2).sum(-1) - mean**2).sum().item()
            gaps, accepted = torch.cat(gaps), rig.wait(Pool([replica]).draft_metrics())["acceptance_length"]
            agreeing = torch.cat(same).float().mean().item() if GPU else None
            print(
                f"{case}: {accepted=:.2f} {agreeing=} gaps",
                gaps.median(),
                gaps.nan_to_num(posinf=9).quantile(0.99),
                gaps.max(),
            )
            assert (2 if GPU else 1.25) < accepted < 3.9  # by chance it would be 1.01
            if not GPU and "3_5" not in family:
                assert gaps.max() < 1e-3
            else:  # in BF16 a router or top-p may decide otherwise
                assert gaps.median() < 0.03 and (gaps < 0.25).float().mean() > 0.98
            assert not GPU or agreeing > 0.95
        print(f"{case}: z = {surprises / variance**0.5:.2f}")
        assert abs(surprises) < 4 * variance**0.5


RUNS = {
    "colocated": "placement=colocated trainer.lr=1e-4",
    "keep_cache": "rollout.max_age=2 rollout.weight_update=keep_cache trainer.lr=2e-5",
    "recompute": "rollout.max_age=2 rollout.weight_update=recompute trainer.lr=2e-5",
}


@pytest.mark.engines
@pytest.mark.long
@pytest.mark.parametrize("case", RUNS)
def test_a_run_with_a_draft_trains_on_its_own_logprobs(tmp_path, run, case):
    config, overrides = drafting(tmp_path, "llama")
    overrides += ["steps=6", "model.max_seq_len=64", "rollout.max_new_tokens=24", "rollout.samples_per_prompt=4"]
    succeed(config, *overrides, "generator.draft.max_requests=24", "recovery.retries=0", *RUNS[case].split())
    accepted = [row["acceptance_length"] for row in metrics(run) if "acceptance_length" in row]
    print(case, errors(run), accepted, [row["groups_in_flight"] for row in metrics(run)])
    assert len(errors(run)) == 6 and max(errors(run)) < (1.0001 if case == "colocated" and not GPU else 1.05)
    assert len(accepted) >= 3 and min(accepted) > 1.2


def without(folder, tensor):
    stored = families.tensors(folder)
    del stored[tensor]
    drafts.save_file(stored, folder / "model.safetensors")


def test_a_draft_that_cannot_work_is_refused_before_the_queue(tmp_path):
    def refusal(model, *overrides):
        with pytest.raises(InputError) as raised:
            prepare(load_config(tiny.save_config(tmp_path, model), ["generator.draft.tokens=2", *overrides]))
        return str(raised.value)

    llama, glm, qwen = (drafts.save_policy(tmp_path / name, name) for name in ("llama", "glm4_moe", "qwen3_5"))
    eagle = drafts.save_eagle3(tmp_path / "eagle")
    named = f"generator.draft.name={eagle}"
    assert "has no multi-token head" in refusal(llama)
    assert "is no folder" in refusal(llama, f"{named}-2")
    assert "is not an EAGLE-3 head" in refusal(llama, f"generator.draft.name={llama}")
    assert "cannot draft for a glm4_moe" in refusal(glm, named)
    assert "generator.parallel.pp" in refusal(llama, named, "generator.gpus_per_node=2", "generator.parallel.pp=2")
    assert "trainer.router.replay" in refusal(glm, "trainer.router.replay=true")
    assert "lower it to 250" in refusal(qwen, "model.max_seq_len=256")
    assert "enable_prefix_caching" in refusal(qwen, "generator.vllm.enable_prefix_caching=true")
    biased = "generator.vllm.speculative_config={method: mtp, draft_sample_method: probabilistic}"
    assert "is set by slurm_rl" in refusal(glm, biased)
    assert "policy's distribution" in refusal(glm, biased, "generator.draft=null")
    for at, (changes, complaint) in enumerate(
        [
            ({"vocab_size": 128}, "a vocabulary of 128"),
            ({"eagle_aux_hidden_state_layer_ids": [2, 8, 13]}, "reads layer 13"),
            ({"draft_vocab_size": 50}, "lm_head.weight is absent"),
            ({"quantization_config": {"quant_method": "fp8"}}, "is quantised"),
        ]
    ):
        assert complaint in refusal(llama, f"generator.draft.name={drafts.save_eagle3(tmp_path / str(at), **changes)}")
    without(glm, "model.layers.4.mlp.experts.7.up_proj.weight")
    assert "experts.7.up_proj.weight is absent" in refusal(glm)

    inputs = prepare(load_config(tiny.save_config(tmp_path, llama), [named])).inputs()
    assert inputs.draft == str(eagle) and str(eagle) in inputs.paths  # so that a container sees it
