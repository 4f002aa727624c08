"""Seconds of a step, by phase. Rates within a GPU are fitted to one H100; those between GPUs are assumed."""

import math
from dataclasses import dataclass

from slurm_rl.config import Config
from slurm_rl.config.placement import place
from slurm_rl.models.layout import micro_batches_at_once
from slurm_rl.planner import memory
from slurm_rl.planner.cards import Card
from slurm_rl.planner.sizes import Sizes

MATRIX_SHARE, ATTENTION_SHARE, HOPPER_ATTENTION_SHARE = 0.69, 0.185, 0.355  # of the peak
OTHER_TRAFFIC = 7.5  # bytes that the small kernels move, for each that is saved
FORWARD = 0.32  # a log-prob pass, of the time of a training pass
FP8_GAIN = 0.12, 0.24  # the fraction of a training pass, and of a log-prob pass, that FP8 saves
LAUNCH_S = {False: 0.004, True: 0.015}  # the host's time for a pack in one layer, without experts and with them
DECODE_SHARE, LAYER_S = 0.88, 60e-6  # of the memory's rate; the gaps between a layer's kernels
EXPERTS_SLOWER = 1.33  # the time to read the experts' weights, of that for other weights
HOST_S, REQUEST_S = 0.004, 55e-6  # vLLM's engine, for a step and for each request in it
FAST_DECODE_S = 35e-6  # what our fast decode path takes off the latter
DECODE_GRAPHS_S, GRAPHED = 0.0035, 512  # and what our graphs take off the former, up to so many requests
FP8_CACHE = 0.7  # the time to read a cache in FP8, of that for BF16
EAGER_LAYER_S, ALL_REDUCE_S = 1e-3, {True: 10e-6, False: 60e-6}  # without CUDA graphs; within NVLink and beyond
HOST_RATE = 25e9  # bytes a second, to pinned memory
HANDOVER_RATE, SLEEP_S = 28e9, 0.18  # of weights within a GPU; a replica's falling asleep, and so its waking too


@dataclass(frozen=True)
class Lengths:
    """The lengths of prompts and replies. Replies are exponential, and cut at `longest`."""

    prompt: float
    reply: float
    longest: int

    @property
    def reach(self) -> float:
        """The length beyond which next to no reply gets."""
        return min(self.longest, 12 * self.reply)

    def running(self, points: int = 64) -> list[tuple[float, float]]:
        """At evenly spaced places in a reply: the context, and the fraction of replies that get that far."""
        places = [(index + 0.5) * self.reach / points for index in range(points)]
        scale = self.reply
        for _ in range(50):
            fractions = [math.exp(-place / scale) for place in places]
            scale *= self.reply / max(sum(fractions) * self.reach / points, 1e-9)
        return [(self.prompt + place, fraction) for place, fraction in zip(places, fractions, strict=True)]


@dataclass(frozen=True)
class Phases:
    generate_s: float  # of one batch
    crowded_s: float  # the same, for each of the batches that are under way together
    logprob_s: float
    train_s: float
    sync_s: float

    def step_s(self, config: Config) -> float:
        training, age = self.logprob_s + self.train_s, config.rollout.max_age
        if not age:
            return self.generate_s + training + self.sync_s
        if config.rollout.weight_update == "drain":
            return max(self.generate_s, training) + self.sync_s
        return max(training, self.crowded_s, (self.generate_s + training) / (1 + age)) + self.sync_s

    def bottleneck(self, config: Config) -> str:
        training = self.logprob_s + self.train_s
        waiting = self.step_s(config) - self.sync_s - training
        generation = waiting + training * (config.rollout.max_age > 0 and waiting > 0.01 * training)
        return max((generation, "generation"), (training, "the trainer"), (self.sync_s, "the sync"))[1]


def training(config: Config, sizes: Sizes, card: Card, lengths: Lengths) -> tuple[float, float, float]:
    """Seconds of the log-prob passes, the updates, and the sync."""
    trainer, parallel, placement, spec = config.trainer, config.trainer.parallel, place(config), sizes.spec
    shape, stages, ranks = spec.transformer, sizes.stages(trainer), parallel.tp * parallel.cp
    running, length = lengths.running(), lengths.prompt + lengths.reply
    context = sum(at * part for at, part in running) / sum(part for _, part in running) * lengths.reply / length
    matrices = 6 * spec.matrix_weights * (2 / 3 if trainer.lora else 1)
    attention = spec.attention_flops(2 * context) / (2 * context)
    attention /= HOPPER_ATTENTION_SHARE if card.hopper and trainer.attention == "auto" else ATTENTION_SHARE
    token_s = (matrices / MATRIX_SHARE + attention) / card.flops
    token_s += OTHER_TRAFFIC * sum(one.saved for one in sizes.layers) / card.memory_rate
    for size, span, values in [  # a token's values that cross the links, in a layer's two passes
        (parallel.tp, parallel.tp, 8 * parallel.tp),
        (parallel.cp, ranks, 5),
        (parallel.ep, parallel.ep, 4 * shape.get("moe_router_topk", 0)),
    ]:
        token_s += (1 - 1 / size) * 2 * values * shape["hidden_size"] * shape["num_layers"] / card.link_rate(span)

    tokens = config.batch_size * config.sequences_together * length / placement.data_parallel
    packs = math.ceil(tokens / config.micro_batch_tokens)
    group = config.sequences_together if config.offline else config.rollout.samples_per_prompt
    together = min(max(tokens / packs / length, 1), group)
    rows = tokens / packs * (1 - (1 - 1 / together) * lengths.prompt / length)
    slowest = max(stages, key=lambda parts: sum(bool(one.saved) for one in parts))
    layers = [one for one in slowest if one.saved]
    pack_s = rows * token_s * len(layers) / shape["num_layers"] / ranks
    launch_s = sum(LAUNCH_S[bool(one.experts)] for one in layers)
    in_fp8 = sizes.fp8_fraction(parallel.tp) if trainer.precision == "fp8" else 0.0
    joined, bubble = micro_batches_at_once(config.full_trainer, spec, packs), (parallel.pp - 1) / parallel.vpp
    slower = math.hypot if parallel.ep > 1 else max  # a host that waits for the GPU in each layer cannot run ahead
    pass_s = slower(pack_s * (1 - in_fp8 * FP8_GAIN[0]), launch_s) * (packs + bubble)
    forward_s = FORWARD * slower(pack_s * (1 - in_fp8 * FP8_GAIN[1]), launch_s / joined) * (packs + joined * bubble)

    dense, experts = memory.trained(config, slowest)
    peers = placement.trainer.gpus // parallel.pp
    shared = dense * (1 - parallel.tp / peers) + experts * (1 - parallel.ep / peers)
    updated = (dense * parallel.tp + experts * parallel.ep) / peers
    adam_s = 6 * shared / max(card.link_rate(peers), card.link_rate(peers) * min(card.domain / ranks, 4))
    adam_s += updated * (60 / card.memory_rate + 16 * trainer.offload_optimizer / HOST_RATE)
    updates, algorithm = config.episodes_per_step / config.batch_size, config.algorithm
    passes = updates * (1 + algorithm.needs_reference) - (not algorithm.max_logprob_error and trainer.ppo_epochs == 1)

    sync_s = 2 * sizes.weights / card.network_rate
    if placement.colocated:
        parts = memory.trainer_memory(config, sizes)
        moved = 0 if memory.resident_gib(config, sizes, card) else 2 * (parts["weights"] + parts["optimiser"])
        sync_s += (
            memory.GIB * (moved / HOST_RATE + memory.generator_weights(config, sizes) / HANDOVER_RATE) + 2 * SLEEP_S
        )
    train_s = (
        trainer.ppo_epochs * updates * (pass_s * (1 + FORWARD * trainer.recomputed(len(layers)) / len(layers)) + adam_s)
    )
    reference_s = 2 * (dense + experts) / HOST_RATE * algorithm.needs_reference
    train_s += train_s + updates * forward_s if algorithm.critic else 0
    return passes * forward_s + reference_s, train_s, 0.0 if config.offline else sync_s


def generation(config: Config, sizes: Sizes, card: Card, lengths: Lengths) -> tuple[float, float]:
    """Seconds of generation for a batch alone, and for each of the batches that max_age lets be under way."""
    rollout, batches = config.rollout, 1 + config.rollout.max_age
    if rollout.replay or config.offline:
        return 0.0, 0.0
    requests = math.ceil(rollout.prompts_per_step / place(config).replicas) * rollout.samples_per_prompt
    if dynamic := config.algorithm.dynamic_sampling:
        requests = math.ceil(requests * dynamic.batch_multiplier)
    alone, crowded = (burst_s(config, sizes, card, lengths, count * requests) for count in (1, batches))
    return alone, crowded / batches


def burst_s(config: Config, sizes: Sizes, card: Card, lengths: Lengths, requests: int) -> float:
    """Seconds until one replica has answered so many requests, which come at once."""
    spec, options, tp = sizes.spec, config.generator.vllm, config.generator.parallel.tp
    layers, rate = len(sizes.layers), DECODE_SHARE * card.memory_rate
    weights = memory.generator_memory(config, sizes, card)["weights"] * config.generator.parallel.pp * memory.GIB
    weights -= 2 * sizes.parts["first"].divided / tp * (not spec.tied)
    in_experts = sum(one.experts for one in sizes.layers) / sizes.weights
    unchosen = 1 - spec.transformer.get("moe_router_topk", 0) / (spec.experts or 1)
    gaps_s = layers * (LAYER_S + 2 * (tp > 1) * ALL_REDUCE_S[card.nvlink_joins(tp)])
    room = max(memory.generator_memory(config, sizes, card)["cache"], memory.sequence_gib(config, sizes, 1))
    running, seconds = lengths.running(), 0.0
    plain = not (spec.recurrent or config.trainer.router.replay or config.generator.parallel.pp > 1)
    eager = bool(options.get("enforce_eager"))
    graphed = plain and tp == 1 and card.hopper and not (spec.experts or eager or "compilation_config" in options)
    reading = FP8_CACHE if config.generator.fp8_cache else 1
    most = memory.vllm_number(config, "max_num_seqs", 1024)
    for context, fraction in running:
        count = requests * fraction
        turns = max(count * memory.sequence_gib(config, sizes, context) / room, count / most, min(count, 1))
        batch = count / turns if turns else 0
        reading_s = weights * (1 - in_experts + in_experts * (1 - unchosen**batch) * EXPERTS_SLOWER) / rate
        gpu_s = max(reading_s, 2 * spec.matrix_weights * batch / tp / MATRIX_SHARE / card.flops) + gaps_s
        gpu_s += batch * sizes.cache_bytes(tp, context) * reading / rate
        host_s = HOST_S + eager * layers * EAGER_LAYER_S - (graphed and batch <= GRAPHED) * DECODE_GRAPHS_S
        seconds += (
            turns * max(gpu_s, host_s + batch * (REQUEST_S - plain * FAST_DECODE_S)) * lengths.reach / len(running)
        )
    return seconds
