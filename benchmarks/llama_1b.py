"""Ten GRPO steps on one GPU, with random weights of Llama-3.2-1B's shape. Prints JSON.

python benchmarks/llama_1b.py GSM8K_TRAIN.jsonl [key=value ...]
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from slurm_rl.rundir.run import RunDir
from slurm_rl.weights.link import Link
from slurm_rl.weights.store import Address, host_store, join_store

VOCAB = 128256
SHAPE = LlamaConfig(
    vocab_size=VOCAB,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
    bos_token_id=0,
    eos_token_id=1,
    rope_parameters={
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
)
SETTINGS = """
launcher=local steps=10 checkpoint.every=null data.prompt_template=null model.max_seq_len=1024
rollout.prompts_per_step=32 rollout.samples_per_prompt=16 rollout.max_new_tokens=512
trainer.batch_size=256 trainer.micro_batch_tokens=8192 trainer.recompute_activations=false trainer.lr=5e-6
"""


def save_model(folder: Path, prompts: Path) -> int:
    """Returns the number of parameters."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = LlamaForCausalLM(SHAPE).bfloat16()
    model.save_pretrained(folder)

    learner = ByteLevelBPETokenizer()
    questions = [json.loads(line)["question"] for line in prompts.read_text().splitlines()]
    learner.train_from_iterator(questions, special_tokens=["<s>", "</s>"], show_progress=False)
    learnt = json.loads(learner.to_str())
    vocab = learnt["model"]["vocab"]
    # The other ids are words, and one in fifty holds a number. So a random reply is sometimes right, and the
    # weights change between syncs: without that, a low log-prob error would prove nothing about the sync.
    for index in range(len(vocab), VOCAB):
        word = "Ġzq" + "".join(chr(97 + int(digit)) for digit in str(index))
        vocab[word if index % 50 else f"Ġ{index // 50 % 50}{word}"] = index
    tokenizer = Tokenizer.from_str(json.dumps(learnt))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return model.num_parameters()


def broadcast(rank: int, address: Address, elements: int) -> float:
    """The time for as many bytes as a sync moves, between two processes on this GPU, and nothing else."""
    os.environ.update(NCCL_HOSTID=f"bare-{rank}", NCCL_SOCKET_IFNAME="=lo")
    link = Link(join_store(address, 60), rank, 2, torch.device("cuda:0"), 60)
    flat = torch.zeros(elements, dtype=torch.bfloat16, device="cuda")
    times = []
    for _ in range(4):
        began = time.monotonic()
        link.wait(link.broadcast(flat))
        torch.cuda.synchronize()
        times.append(time.monotonic() - began)
    link.close()
    return fmean(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="llama-1b-"))
    parameters = save_model(folder / "model", arguments.prompts)
    torch.cuda.empty_cache()

    inputs = [f"model.name={folder / 'model'}", f"data.train={arguments.prompts}", f"run_dir={folder / 'run'}"]
    launch = [sys.executable, "-m", "slurm_rl.launch", "grpo-llama-h100", *SETTINGS.split(), *inputs]
    subprocess.run([*launch, *arguments.overrides], check=True, stdout=sys.stderr)
    _store, address = host_store("127.0.0.1", 60)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        bare_s = max(pool.starmap(broadcast, [(rank, address, parameters) for rank in (0, 1)]))

    rows = RunDir(folder / "run").metrics.read()
    means = ["tokens_per_s_per_gpu", "tokens", "step_s", "generate_s", "logprob_s", "train_s", "sync_s"]
    result = {
        "gpu": torch.cuda.get_device_name(),
        **{key: round(fmean(row[key] for row in rows[1:]), 3) for key in means},  # the first step warms up
        "bare_broadcast_s": round(bare_s, 3),
        **{key: [round(row[key], 4) for row in rows] for key in ("token_mult_prob_error", "grad_norm", "kl")},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
