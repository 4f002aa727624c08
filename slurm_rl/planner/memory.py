"""GiB on the fullest GPU of each role, by part. Experts are taken to get equally many tokens."""

import math
from collections.abc import Iterator

from slurm_rl.config import Config
from slurm_rl.config.launcher import ROLES
from slurm_rl.config.placement import place
from slurm_rl.errors import InputError
from slurm_rl.models.spec import ModelSpec
from slurm_rl.planner.cards import CARDS, Card, launcher_text, named_cards, usual_card
from slurm_rl.planner.sizes import Part, Sizes

GIB = 2**30
SMALL_CARD = 15  # GiB that a card of unknown type is trusted to have
OVERHEAD = 4.0  # GiB beside the tensors: CUDA, NCCL, graphs, and what the allocator cannot use
MOST_FRACTION = 0.9
_SHRINKING = {"cpu_offload_gb", "offload_group_size", "quantization"}  # options of vLLM that this does not follow

Parts = dict[str, float]


def trainer_memory(config: Config, sizes: Sizes) -> Parts:
    """GiB of a trainer rank's tensors with full micro-batches, by purpose."""
    stages = sizes.stages(config.trainer)
    return max((_stage(config, sizes, *one) for one in enumerate(stages)), key=lambda parts: sum(parts.values()))


def held(config: Config, parts: list[Part]) -> tuple[float, float]:
    """The weights of one trainer rank: those that all data-parallel ranks have, and its experts'."""
    parallel = config.trainer.parallel
    return sum(one.whole + one.divided / parallel.tp for one in parts), sum(one.experts for one in parts) / parallel.ep


def trained(config: Config, parts: list[Part]) -> tuple[float, float]:
    if not (lora := config.trainer.lora):
        dense, experts = held(config, parts)
        return dense - sum(one.tower for one in parts if not config.trainer.train_tower), experts
    experts = sum(one.expert_edges for one in parts) / config.trainer.parallel.ep
    return lora.rank * sum(one.edges for one in parts), lora.rank * experts


def updated(config: Config, parts: list[Part]) -> float:
    """The weights for which one trainer rank keeps the optimiser's state."""
    parallel, (dense, experts) = config.trainer.parallel, trained(config, parts)
    return (dense * parallel.tp + experts * parallel.ep) * parallel.pp / place(config).trainer.gpus


def _stage(config: Config, sizes: Sizes, stage: int, parts: list[Part]) -> Parts:
    trainer, parallel = config.trainer, config.trainer.parallel
    fp32, (dense, experts) = trainer.precision == "fp32", trained(config, parts)
    rows = config.micro_batch_tokens / parallel.tp / parallel.cp * (1 + fp32)
    saved = [one.saved * rows for one in parts if one.saved]
    packs = parallel.pp - stage if parallel.vpp == 1 else parallel.pp + (parallel.pp - 1 - 2 * stage) / parallel.vpp
    # A pack's logits come and go before its layers' backward pass begins.
    logits = config.micro_batch_tokens / parallel.cp * sizes.spec.vocab_size / parallel.tp * 2 * (1 + fp32)
    passing = min(logits + min(logits, GIB / 2), 1.5 * GIB) * (stage == parallel.pp - 1)
    if count := trainer.recomputed(len(saved)):  # the first layers, whose turn comes when the others' memory is free
        passing = max(passing, 1.5 * max(saved) - sum(saved[count:]))
        saved[:count] = [2 * sizes.spec.transformer["hidden_size"] * rows] * count
    if stage == 0 and (table := sizes.spec.layers[0].get("per_layer_embedding.weight")):  # its gradient comes whole
        passing = max(passing, math.prod(table.shape) / parallel.tp * 2 * (1 + fp32))
    if sizes.spec.mamba:  # one stretch of tokens in its backward pass, with some thirty values in FP32 for each feature
        features = sizes.spec.transformer["mamba_num_heads"] * sizes.spec.transformer["mamba_head_dim"]
        passing += min(config.micro_batch_tokens, 4096) * 120 * features / parallel.tp / parallel.cp
    state = {
        "weights": sum(held(config, parts)) * 2 * (1 + fp32) / GIB,
        "gradients": 4 * (dense + experts) / GIB,
        "optimiser": updated(config, parts) * (4 * (not fp32) + 8 * (not trainer.offload_optimizer)) / GIB,
    }
    critic = {"critic": sum(state.values())} if config.algorithm.critic else {}
    return state | critic | {"activations": (packs * sum(saved) + passing) / GIB}


def vllm_number(config: Config, name: str, default: float) -> float:
    """A number from `generator.vllm`, or the default.

    An option may also be null, or any text; judging it is left to vLLM.
    """
    try:
        return float(config.generator.vllm[name]) or default
    except (KeyError, TypeError, ValueError):
        return default


def sync_gib(config: Config, sizes: Sizes) -> float:
    """What a weight sync takes beside vLLM's own memory: NCCL, the buckets, and copies of the layer being loaded."""
    tp = config.generator.parallel.tp
    layer = max(one.whole + (one.divided + one.experts) / tp for one in sizes.layers)
    return 2 + 3 * (config.weights.bucket_mb / 1024 + 2 * max(layer, sizes.parts["first"].divided) / GIB)


def vllm_fraction(config: Config, sizes: Sizes, card: Card) -> float:
    """vLLM's part of a GPU's memory, unless the config sets it."""
    others = sync_gib(config, sizes) + OVERHEAD * place(config).colocated + resident_gib(config, sizes, card)
    return min(1 - others / card.gib, MOST_FRACTION)


def resident_gib(config: Config, sizes: Sizes, card: Card) -> float:
    """A colocated trainer's weights and optimiser if they stay on the GPU while the replicas generate, or else 0.

    They stay if vLLM still has what the config gives it, or else a cache for all of a step's samples at full length.
    """
    if not (placement := place(config)).colocated:
        return 0.0
    parts, sampling = trainer_memory(config, sizes), config.algorithm.dynamic_sampling
    state = parts["weights"] + parts["optimiser"] + parts.get("critic", 0)
    samples = config.rollout.samples_per_step * (sampling.batch_multiplier if sampling else 1)
    cache = math.ceil(samples / max(placement.replicas, 1)) * longest_gib(config, sizes)
    vllm = generator_weights(config, sizes) + vllm_number(config, "kv_cache_memory_bytes", cache * GIB) / GIB + OVERHEAD
    if fraction := vllm_number(config, "gpu_memory_utilization", 0):
        vllm = max(fraction * card.gib, vllm if "kv_cache_memory_bytes" in config.generator.vllm else 0)
    return state if state + OVERHEAD + sync_gib(config, sizes) + vllm <= card.gib else 0.0


def generator_weights(config: Config, sizes: Sizes) -> float:
    """GiB of the weights on one generator GPU."""
    parallel, width = config.generator.parallel, {"fp8": 1, "fp32": 4}.get(config.generator.precision, 2)
    return sum(
        (one.whole + (one.divided + one.experts) / parallel.tp) * (width if one.saved else max(width, 2))
        for one in sizes.parts.values()
    ) / (parallel.pp * GIB)


def generator_memory(config: Config, sizes: Sizes, card: Card) -> Parts:
    """GiB on one generator GPU, by purpose.

    The cache is what the weights leave of vLLM's memory fraction, and so may be negative.
    """
    options, weights = config.generator.vllm, generator_weights(config, sizes)
    fraction = vllm_number(config, "gpu_memory_utilization", vllm_fraction(config, sizes, card))
    given = options.get("kv_cache_memory_bytes")
    return {
        "weights": weights,
        "cache": given / GIB if type(given) is int else fraction * card.gib - weights - OVERHEAD,
    }


def shortfalls(config: Config, sizes: Sizes, trains: Card, generates: Card, spare: float = 0.0) -> Iterator[str]:
    """What does not fit with this fraction of the estimate to spare."""
    parts = trainer_memory(config, sizes) | {"overhead": OVERHEAD}
    # While it starts, Megatron copies the weights that are trained into a buffer, next to that for their gradients.
    copy = parts["gradients"] / (1 + (config.trainer.precision != "fp32"))
    starting = {key: parts[key] for key in ("weights", "gradients", "critic", "overhead") if key in parts} | {
        "a copy while it starts": copy
    }
    parts = max(parts, starting, key=lambda one: sum(one.values()))
    if sum(parts.values()) * (1 + spare) > trains.gib:
        yield _of_trainer(config, parts, trains)
    parts = generator_memory(config, sizes, generates)
    needed, room = parts["weights"] + longest_gib(config, sizes), sum(parts.values())
    if config.generates and needed * (1 + spare) > (room := min(room, generates.gib)):
        yield (
            f"generator.parallel: a generator GPU would need about {needed:,.0f} GiB for its weights and one sequence, "
            f"and vLLM gets {room:.0f} of one {generates.name}; raise tp, or generator.vllm.gpu_memory_utilization"
        )


def check_memory(config: Config, spec: ModelSpec) -> list[str]:
    """Refuses only what is certain: that weights, gradients and optimiser alone exceed the largest card that
    the launcher may get. Returns what is only likely, or holds only for the smallest."""
    if config.launcher.kind != "slurm" or not all(config.launcher.resources(role).gpus_per_node for role in ROLES):
        return []
    sizes, largest = Sizes.of(spec), max(CARDS.values(), key=lambda card: card.gib)
    named = {role: named_cards(config, role) for role in ROLES}
    trains, generates = ((named[role] or [largest])[-1] for role in ROLES)
    parts = {name: size for name, size in trainer_memory(config, sizes).items() if name != "activations"}
    if sum(parts.values()) > trains.gib:
        raise InputError(_of_trainer(config, parts, trains))
    likely = list(shortfalls(config, sizes, trains, generates))
    weights = generator_memory(config, sizes, generates)["weights"]
    if weights > generates.gib and config.generates and not config.generator.vllm.keys() & _SHRINKING:
        raise InputError(likely[-1])
    if not likely:
        smallest = [(named[role] or [largest])[0] for role in ROLES]
        advice = "If the job gets a larger card, say which in launcher.gpu_type or launcher.constraint"
        likely = [f"{one}. {advice}" for one in shortfalls(config, sizes, smallest[0], smallest[1])]
    needs = {"trainer": sum(trainer_memory(config, sizes).values()) + OVERHEAD, "generator": weights + OVERHEAD}
    for role in ROLES[: 1 + config.generates]:
        surely = SMALL_CARD if launcher_text(config, role) else usual_card(config).gib
        if not (named[role] or likely) and needs[role] > surely:
            likely.append(
                f"launcher.gpu_type: names none of {', '.join(CARDS)}, so see for yourself that a {role} GPU has "
                f"{needs[role]:,.0f} GiB; `slurm-rl plan --gpu-memory GIB` says what for"
            )
    return likely


def _of_trainer(config: Config, parts: Parts, card: Card) -> str:
    offloaded = sum(parts.values()) - parts.get("optimiser", 0) * 2 / 3
    remedies = ["add nodes and raise tp, pp or ep"]
    if "activations" in parts and config.trainer.recompute_activations is False:
        remedies += ["set trainer.recompute_activations"]
    remedies += ["set trainer.offload_optimizer"] * (not config.trainer.offload_optimizer and offloaded <= card.gib)
    listed = ", ".join(f"{name} {size:,.0f}" for name, size in parts.items())
    return (
        f"trainer.parallel: a trainer GPU would need about {sum(parts.values()):,.0f} GiB ({listed}), and one "
        f"{card.name} has {card.gib:.0f}; {', or '.join(remedies)}. `slurm-rl plan --gpus N` proposes a layout"
    )


def longest_gib(config: Config, sizes: Sizes) -> float:
    """The cache on one GPU without which vLLM does not start: that of the longest sequence, while it is being read."""
    ahead = 2 * int(vllm_number(config, "max_num_batched_tokens", 8192))  # two steps may be under way
    return sequence_gib(config, sizes, config.model.max_seq_len, ahead)


def sequence_gib(config: Config, sizes: Sizes, length: float, ahead: int = 0) -> float:
    """One sequence's part of the cache, on one GPU."""
    parallel, halved = config.generator.parallel, config.generator.fp8_cache
    return max(sizes.cache_bytes(parallel.tp, length, ahead), 1) / parallel.pp / (1 + halved) / GIB
