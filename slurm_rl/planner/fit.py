"""The settings that choose themselves: the fastest that fit a card. The job and the planner both ask here."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from slurm_rl.config import Config
from slurm_rl.config.placement import place
from slurm_rl.config.schema import Trainer
from slurm_rl.planner import memory, timing
from slurm_rl.planner.cards import CARDS, Card, cards_in
from slurm_rl.planner.memory import GIB, MOST_FRACTION, OVERHEAD
from slurm_rl.planner.sizes import Sizes

MOST_ROWS = 65536  # of a micro-batch on one GPU; by then even the smallest model keeps it busy
MOST_ELEMENTS = 2**31  # of a layer's activations, so that no kernel's 32-bit index overflows
SPARE = 0.15  # of the estimate for activations, which is within 5% for full micro-batches
CPU_TOKENS = 1024
MOST_REQUESTS, FEWEST_REQUESTS = 1024, 256
SHARED_CACHE = 0.2  # of a GPU that also trains, for the caches of all its replicas


def describe(trainer: Trainer) -> str:
    recompute = str(trainer.recompute_activations).lower()
    return f"trainer.micro_batch_tokens = {trainer.micro_batch_tokens} and trainer.recompute_activations = {recompute}"


def real_card(name: str, gib: float) -> Card:
    """The card by the name that the driver gives.

    An unknown card's rates only rank the choices, so any card's will do.
    """
    return replace(next(iter(cards_in(name)), CARDS["H100"]), name=name, gib=gib)


def fit_trainer(config: Config, sizes: Sizes, card: Card | None) -> Config:
    """The config with micro-batch size and recomputation filled in, where the config leaves them open.

    No `card` means a CPU.

    If nothing fits, these are the settings that need least memory.
    """
    given = config.trainer
    if card is None:
        tokens = given.micro_batch_tokens or max(config.model.max_seq_len, CPU_TOKENS)
        return _with(config, tokens, given.recompute_activations or False)

    spare = SPARE * (2 if given.parallel.ep > 1 else 1)  # some ranks' experts get more tokens than others

    def fits(tokens: int, recompute: bool | int) -> bool:
        parts = memory.trainer_memory(_with(config, tokens, recompute), sizes)
        return sum(parts.values()) + spare * parts["activations"] + OVERHEAD <= card.gib

    fitting, choices = [], _recomputed(given, sizes)
    for tokens in _micro_batch_sizes(config, sizes):
        if (least := bisect.bisect_left(choices, True, key=partial(fits, tokens))) == len(choices):
            break
        fitting.append(_with(config, tokens, choices[least]))
    if not fitting:
        return _with(config, config.micro_batch_tokens, choices[-1])
    lengths = guessed_lengths(config)
    seconds = [sum(timing.training(one, sizes, card, lengths)[:2]) for one in fitting]
    return [one for one, time in zip(fitting, seconds, strict=True) if time <= 1.01 * min(seconds)][-1]


def guessed_lengths(config: Config, prompt: int | None = None, reply: float | None = None) -> timing.Lengths:
    """What a run's lengths are taken to be, where they are not given."""
    prompt = min(128, config.model.max_seq_len // 4 + 1) if prompt is None else prompt
    longest = min(config.max_reply_length, config.model.max_seq_len - prompt)
    return timing.Lengths(prompt, max(longest / 4, 1) if reply is None else reply, longest)


def smaller(config: Config, sizes: Sizes, tried: Trainer) -> Trainer | None:
    """The settings to try after `tried` ran out of memory. What the config sets is kept."""
    tokens, choices = tried.micro_batch_tokens or 0, _recomputed(config.trainer, sizes)
    if tokens > config.micro_batch_tokens:
        return tried.model_copy(update={"micro_batch_tokens": max(tokens // 2, config.micro_batch_tokens)})
    if tried.recompute_activations is choices[-1] or len(choices) == 1:
        return None
    more = int(tried.recompute_activations or 0) + math.ceil(len(choices) / 4)
    return tried.model_copy(update={"recompute_activations": choices[min(more, len(choices) - 1)]})


def _with(config: Config, tokens: int, recompute: bool | int) -> Config:
    chosen = {"micro_batch_tokens": tokens, "recompute_activations": recompute}
    return config.model_copy(update={"trainer": config.trainer.model_copy(update=chosen)})


def _micro_batch_sizes(config: Config, sizes: Sizes) -> Iterator[int]:
    """From the longest sequence upwards, by factors of 4/3 and 3/2 in turn."""
    yield (least := config.micro_batch_tokens)
    parallel, widest = config.trainer.parallel, max(layer.saved for layer in sizes.layers) // 2
    update = math.ceil(config.batch_size / place(config).data_parallel) * config.model.max_seq_len
    update *= config.sequences_together
    most = min(update, min(MOST_ROWS, MOST_ELEMENTS // widest) * parallel.tp * parallel.cp)
    if not config.trainer.micro_batch_tokens:
        yield from (size for power in range(4, 24) for size in (2 << power, 3 << power) if least < size <= most)


def _recomputed(trainer: Trainer, sizes: Sizes) -> list[bool | int]:
    """The settings for recomputation, from the fastest. The one at index n recomputes n layers."""
    if trainer.recompute_activations is not None or any(key.startswith("recompute_") for key in trainer.megatron):
        return [trainer.recompute_activations or False]
    return [False, *range(1, max(trainer.parallel.chunks(len(sizes.layers)))), True]


@dataclass(frozen=True)
class GeneratorFit:
    options: dict[str, Any]  # of vLLM, which `generator.vllm` overrides
    gib: float  # all that a replica takes of each of its GPUs


def fit_generator(config: Config, sizes: Sizes, card: Card, replicas_per_gpu: int = 0) -> GeneratorFit:
    """vLLM's memory and its most requests at once. `replicas_per_gpu` is 0 unless a trainer runs there meanwhile."""
    placement, rollout, given = place(config), config.rollout, config.generator.vllm
    rounds = config.algorithm.dynamic_sampling.batch_multiplier if config.algorithm.dynamic_sampling else 1
    requests = math.ceil(rollout.samples_per_step * rounds * (1 + rollout.max_age) / max(placement.replicas, 1))
    requests = min(max(1 << (requests - 1).bit_length(), FEWEST_REQUESTS), MOST_REQUESTS)
    weights, sync = memory.generator_memory(config, sizes, card)["weights"], memory.sync_gib(config, sizes)
    options: dict[str, Any] = {}
    if replicas_per_gpu and "gpu_memory_utilization" not in given:
        # vLLM would size its cache by watching the GPU's free memory, which the trainer is changing at the same time.
        longest = memory.longest_gib(config, sizes) + 2 * _state_gib(config, sizes)
        cache = min(max(requests * longest, 1), SHARED_CACHE * card.gib / replicas_per_gpu)
        options["kv_cache_memory_bytes"] = int(memory.vllm_number(config, "kv_cache_memory_bytes", cache * GIB))
        cache = options["kv_cache_memory_bytes"] / GIB
        fraction = min((weights + cache) / card.gib, MOST_FRACTION)  # vLLM only checks that so much is free
        used = weights + cache + OVERHEAD
    else:
        fraction = memory.vllm_fraction(config, sizes, card)
        used = memory.vllm_number(config, "gpu_memory_utilization", fraction) * card.gib
        cache = memory.vllm_number(config, "kv_cache_memory_bytes", (used - weights - OVERHEAD) * GIB) / GIB
    if state := _state_gib(config, sizes):  # vLLM refuses to start unless that many requests' states fit the cache
        requests = min(requests, max(int(cache / 2 / state), 1))
    requests = min(requests, int(memory.vllm_number(config, "max_num_batched_tokens", requests)))
    options |= {"gpu_memory_utilization": max(math.floor(fraction * 100), 1) / 100, "max_num_seqs": requests}
    return GeneratorFit({name: value for name, value in options.items() if name not in given}, used + sync)


def _state_gib(config: Config, sizes: Sizes) -> float:
    """One request's recurrent state in FP32, on one GPU."""
    parallel = config.generator.parallel
    return sizes.state_bytes / parallel.tp / parallel.pp / GIB
