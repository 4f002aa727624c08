"""A whole colocated run on one GPU, with the times of its weight sync and its moves. Prints JSON.

python benchmarks/colocated.py [--shape llama-8b] [--steps 2] [key=value ...]

The run has the settings of the recipe grpo-llama-3.1-8b-2n8g, and one GPU's part of its samples. It trains LoRA
adapters, since one GPU has no room for all of Adam's state. The weights are random, and end a reply at any token with
the same chance, so that replies have the published mean length. On a CPU the model is tiny.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import shapes
import torch

from slurm_rl.models import load_spec
from slurm_rl.rundir.run import RunDir

GPU = torch.cuda.is_available()
SHAPES = {"llama-8b": shapes.LLAMA_8B, "llama-1b": shapes.LLAMA_1B, "tiny": shapes.TINY}
PROMPTS, PROMPT_TOKENS, BATCH = 4, 127, 32  # the recipe has 16 GPUs, and 32 samples for each of 64 prompts
MEAN = 1040 if GPU else 8  # 1,019 once cut at the recipe's 4,096 tokens
REWARD = "def reward(completions, **columns):\n    return [float(len(text) % 2) for text in completions]\n"


def save_model(folder: Path, shape: Any) -> None:
    """The embedding's first unit outweighs all else in the residual stream, and only the end token's logit reads it."""
    shape.tie_word_embeddings = False
    tensors = load_spec(shapes.save_hollow(folder, shape)).tensors
    noise_N = torch.randn(2**24).mul_(0.02).bfloat16()

    def write(name: str, at: int) -> None:
        count = math.prod(size := tensors[name])
        values = (
            noise_N.repeat(-(-count // len(noise_N)))[:count].view(size) if size[1:] else torch.ones(size).bfloat16()
        )
        if "embed_tokens" in name:
            values[:, 0] = 2**20  # the layers are alike, so their outputs add up to a norm of some thousands
        elif "lm_head" in name:
            values[:, 0] = 0
            values[shapes.EOS, 0] = math.log(shape.vocab_size / MEAN) / math.sqrt(shape.hidden_size)
        assert os.pwrite(file.fileno(), values.view(torch.uint8).numpy().data, at) == values.nbytes

    with open(folder / "model.safetensors", "r+b") as file, ThreadPoolExecutor(8) as threads:
        header = json.loads(file.read(length := int.from_bytes(file.read(8), "little")))
        list(threads.map(write, header, [8 + length + one["data_offsets"][0] for one in header.values()]))


def launch(folder: Path, steps: int, overrides: list[str]) -> RunDir:
    prompts = ({"prompt": f"{number:04}".ljust(PROMPT_TOKENS, "x")} for number in range(PROMPTS * steps))
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
    (folder / "reward.py").write_text(REWARD)
    settings = f"""launcher=local steps={steps} run_dir={folder / "run"} model.name={folder / "model"}
        env.name={folder / "reward.py"}:reward data.train={folder / "data.jsonl"} data.holdout=null
        data.prompt_template=null rollout.prompts_per_step={PROMPTS} trainer.batch_size={BATCH}
        trainer.nodes=1 trainer.parallel.pp=1 trainer.lora.rank=32 trainer.lr=1e-5 generator.vllm.load_format=dummy"""
    on_cpu = [] if GPU else ["trainer.precision=fp32", "generator.precision=fp32", "model.max_seq_len=256"]
    command = ["-m", "slurm_rl.launch", "performance/grpo-llama-3.1-8b-2n8g", *settings.split(), *on_cpu, *overrides]
    subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
    return RunDir(folder / "run")


def parts(run: RunDir, steps: int) -> dict[str, Any]:
    """What the logs say of each step's moves. `take` and `keep_weights` are in `move_s`, and the others in `sync_s`."""
    found, trainer = defaultdict[str, list[float]](list), run.log("trainer-0").read_text()
    step = r"move=take .*\n(?:.*\n)*?.*move=give .*"  # from one turn's beginning to its end
    for turn in re.findall(step, trainer):
        totals = defaultdict[str, float](float)
        for move, seconds, moved in re.findall(r"move=(\w+) seconds=(\S+) bytes=(\d+)", turn):
            totals[f"{move}_s"] += float(seconds)
            totals[f"{move}_bytes"] += int(moved)
        for key, value in totals.items():
            found[key].append(round(value, 3))
    for key, seconds in re.findall(r"(wake_\w+_s|transfer_s)=(\S+)", run.log("coordinator").read_text()):
        found[key].append(float(seconds))
    flags = {"handed_over": "handed over" in trainer, "trainer_stays_on_gpu": "stay on the GPU" in trainer}
    return flags | {key: values[-steps:] for key, values in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b" if GPU else "tiny")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a new folder for the model and the run")
    given = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as name:
        save_model((folder := (given.keep or Path(name)).resolve()) / "model", SHAPES[given.shape])
        run = launch(folder, given.steps, given.overrides)
        rows = [row for row in run.metrics.read() if row["step"]]
        keys = "tokens", "response_length", "step_s", "generate_s", "logprob_s", "train_s", "sync_s", "move_s"
        result = {
            "device": torch.cuda.get_device_name() if GPU else "CPU",
            "weights_bytes": (folder / "model" / "model.safetensors").stat().st_size,
            "sync_and_moves_s": round(fmean(row["sync_s"] + row["move_s"] for row in rows), 3),
            "tokens_per_s": [round(row["tokens"] / row["step_s"]) for row in rows],
            **{key: [round(row[key], 3) for row in rows] for key in (*keys, "token_mult_prob_error")},
        }
        print(json.dumps(result | parts(run, given.steps)))


if __name__ == "__main__":
    main()
