"""The same SFT or DPO work on one GPU, by slurm_rl at its defaults and by TRL in several set-ups. Prints JSON.

python benchmarks/offline_against_trl.py sft|dpo GSM8K_TRAIN.jsonl [--sides ours trl] [key=value ...]

Needs trl, accelerate and liger-kernel. The model has Llama-3.2-1B's shape and random weights. A row joins one to eight
problems: its prompt has their questions, and its reply their answers. Padding does not count as tokens.
"""

import argparse
import contextlib
import gc
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import shapes
import torch
from against_trl import GPU, apart, save_model

from slurm_rl.rundir.run import RunDir

BATCH, CONTEXT, WARM_UP = (64, 4096, 4) if GPU else (4, 4096, 1)
# TRL's weights, and its rows in a micro-batch. In FP32 it computes in BF16 and keeps master weights, as we do.
SET_UPS = {
    "sft": ["bfloat16:64", "bfloat16:32", "bfloat16:16", "float32:32"],
    "dpo": ["bfloat16:16", "bfloat16:8", "bfloat16:32", "float32:16"],
}


def save_rows(file: Path, problems: list[dict[str, str]], kind: str, count: int) -> None:
    rng = random.Random(0)
    with file.open("w") as opened:
        for _ in range(count):
            own, others = (rng.sample(problems, size) for size in [rng.randint(1, 8)] * 2)
            chosen, rejected = ("".join(f"\n{one['answer']}" for one in some) for some in (own, others))
            replies = {"completion": chosen} if kind == "sft" else {"chosen": chosen, "rejected": rejected}
            print(json.dumps({"prompt": "\n".join(one["question"] for one in own)} | replies), file=opened)


def ours(folder: Path, kind: str, steps: int, overrides: list[str]) -> dict[str, Any]:
    settings = f"""launcher=local steps={steps} checkpoint.every=null run_dir={folder / "run"} data.holdout=null
        model.name={folder / "model"} data.train={folder / "data.jsonl"} trainer.batch_size={BATCH}"""
    launch = [sys.executable, "-m", "slurm_rl.launch", f"base/{kind}", *settings.split(), *overrides]
    subprocess.run(launch, check=True, stdout=sys.stderr)
    pairs = list(itertools.pairwise(RunDir(folder / "run").metrics.read()))[WARM_UP - 1 :]
    parts = "tokens", "step_s", "generate_s", "logprob_s", "train_s", "micro_batch_tokens", "mfu", "peak_memory_gib"
    done = [(now["trained_at"] - last["trained_at"], now["tokens"]) for last, now in pairs]
    return rates(done) | {key: fmean(now.get(key, 0) for _, now in pairs) for key in parts}


def trl(folder: Path, kind: str, steps: int, set_ups: list[str]) -> dict[str, Any]:
    """SFT runs without padding, on FlashAttention 2. DPO cannot, and has its rows grouped by length instead."""
    os.dup2(2, 1)  # it logs to the standard output
    import transformers
    import trl
    from datasets import load_dataset

    transformers.AttentionInterface.register("packed", packed_attention)
    data = load_dataset("json", data_files=str(folder / "data.jsonl"), split="train")
    data = data.map(lambda row: {"length": sum(map(len, row.values()))})

    def run(dtype: str, micro_batch: int) -> dict[str, Any]:
        marks, tokens, unpadded = [], [], kind == "sft" and GPU

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                torch.accelerator.synchronize() if GPU else None
                marks.append((time.monotonic(), int(sum(tokens))))

        settings = {
            "output_dir": str(folder / "trl"),
            "max_steps": steps,
            "max_length": None if unpadded else CONTEXT,
            "per_device_train_batch_size": min(micro_batch, BATCH),
            "gradient_accumulation_steps": max(BATCH // micro_batch, 1),
            "model_init_kwargs": {"dtype": dtype, "attn_implementation": "packed" if unpadded else "sdpa"},
            "padding_free": unpadded,
            "train_sampling_strategy": "random" if unpadded else "group_by_length",
            "remove_unused_columns": unpadded,
            "bf16": GPU,
            "gradient_checkpointing": False,
            "use_liger_kernel": GPU,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        arguments = (trl.SFTConfig if kind == "sft" else trl.DPOConfig)(**settings)
        trainer = (trl.SFTTrainer if kind == "sft" else trl.DPOTrainer)(
            str(folder / "model"), args=arguments, train_dataset=data, callbacks=[Clock()]
        )
        compute_loss = trainer.compute_loss

        def counting(model: Any, inputs: dict[str, Any], **others: Any) -> Any:
            tokens.append(inputs["input_ids"].numel() if unpadded else inputs["attention_mask"].sum())
            if unpadded:
                starts = (inputs["position_ids"][0] == 0).nonzero()[:, 0]
                BOUNDS[:] = (
                    torch.cat([starts, starts.new_tensor([tokens[-1]])]).int(),
                    int(inputs["position_ids"].max()) + 1,
                )
            return compute_loss(model, inputs, **others)

        trainer.compute_loss = counting
        trainer.train()
        trainer.accelerator.free_memory()
        return rates([(now[0] - last[0], now[1] - last[1]) for last, now in itertools.pairwise(marks)][WARM_UP - 1 :])

    tried: dict[str, Any] = dict.fromkeys(set_ups, "out of memory")
    for set_up in set_ups:
        with contextlib.suppress(torch.OutOfMemoryError):
            tried[set_up] = run(set_up.partition(":")[0], int(set_up.partition(":")[2]))
        print(set_up, tried[set_up], flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    return tried


BOUNDS: list[Any] = []  # of the micro-batch under way: where its sequences begin, and the length of the longest


def packed_attention(_module: Any, *tensors: torch.Tensor, scaling: float, **_: Any) -> tuple[torch.Tensor, None]:
    """What `flash_attention_2` does in transformers, by torch's own copy of that kernel."""
    from torch.nn.attention.varlen import varlen_attn

    (starts, longest), (q, k, v) = BOUNDS, (one[0].transpose(0, 1).bfloat16() for one in tensors[:3])
    return varlen_attn(q, k, v, starts, starts, longest, longest, scale=scaling, window_size=(-1, 0))[None], None


def rates(steps: list[tuple[float, float]]) -> dict[str, Any]:
    """From each step's seconds and tokens."""
    seconds, tokens = map(sum, zip(*steps, strict=True))
    return {"tokens_per_s": round(tokens / seconds), "by_step": shapes.spread([count / time for time, count in steps])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=SET_UPS)
    parser.add_argument("problems", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--sides", nargs="+", choices=["ours", "trl"], default=["ours", "trl"])
    parser.add_argument("--steps", type=int, default=16, help="of which the first few are not counted")
    parser.add_argument("--set-ups", nargs="+", metavar="DTYPE:ROWS", help="for TRL to try")
    given = parser.parse_intermixed_args()
    problems, result = list(map(json.loads, given.problems.read_text().splitlines())), dict[str, Any]()
    with tempfile.TemporaryDirectory() as name:
        apart(save_model, (folder := Path(name)) / "model", [text for one in problems for text in one.values()])
        save_rows(folder / "data.jsonl", problems, given.kind, BATCH * given.steps)
        if "ours" in given.sides:
            result["slurm_rl"] = ours(folder, given.kind, given.steps, given.overrides)
            print(json.dumps(result), file=sys.stderr)
        if "trl" in given.sides:
            result["TRL"] = apart(trl, folder, given.kind, given.steps, given.set_ups or SET_UPS[given.kind])
    print(json.dumps(result | {"gpu": GPU and torch.cuda.get_device_name()}))


if __name__ == "__main__":
    main()
