"""Whether a model can be divided and run as a config asks. Needs its config.json only."""

import math
import re
from collections.abc import Iterator, Sequence

from slurm_rl.config.schema import Config, GeneratorParallel, Trainer
from slurm_rl.errors import InputError
from slurm_rl.models.folder import FP8_BLOCK
from slurm_rl.models.spec import ModelSpec

_Rule = tuple[str, int, int, str]  # a key, its size, and the number and name of what it must divide
JOINED_TOKENS = 16384  # with so many in a pass, the host keeps up with the GPU


def check_layout(config: Config, spec: ModelSpec) -> None:
    name, trainer, generator = config.model.name, config.trainer, config.generator
    if config.model.max_seq_len > spec.max_positions:
        raise InputError(
            f"model.max_seq_len = {config.model.max_seq_len}: {name} has {spec.max_positions} positions; lower it"
        )
    for key, used in [
        ("trainer.parallel.ep", trainer.parallel.ep > 1),
        ("generator.parallel.ep", generator.parallel.ep > 1),
        ("trainer.router", trainer.router != Trainer().router),
    ]:
        if used and not spec.experts:
            raise InputError(f"{key}: {name} has no experts; remove it")
    for key, size, count, what in [*_of_trainer(trainer, spec), *_of_generator(generator.parallel, spec)]:
        if count % size:
            raise InputError(f"{key} = {size}: does not divide the {count} {what} of {name}; choose a size that does")
    layers = spec.transformer["num_layers"]
    try:
        trainer.parallel.chunks(layers)
    except ValueError as error:
        remedy = "change it, vpp, first_stage_layers or last_stage_layers"
        raise InputError(f"trainer.parallel.pp = {trainer.parallel.pp}: {error} of {name}; {remedy}") from None
    if generator.parallel.pp > layers:
        raise InputError(f"generator.parallel.pp = {generator.parallel.pp}: {name} has {layers} layers; lower it")
    if generator.precision == "fp32" and spec.recurrent and not spec.mamba:
        raise InputError(f"generator.precision = fp32: vLLM runs the DeltaNet layers of {name} in BF16 only; remove it")
    if generator.parallel.pp > 1 and (spec.keys_from or spec.has(0, "per_layer_")):
        reason = f"vLLM's stages do not pass on what the layers of {name} share"
        raise InputError(f"generator.parallel.pp = {generator.parallel.pp}: {reason}; use tp instead")
    if generator.precision == "fp8":
        if not quantized(spec):
            raise InputError(f"generator.precision = fp8: is not supported for the family of {name}; remove it")
        _check_blocks(generator.parallel, spec)
    if fixed := sorted(trainer.megatron.keys() & spec.transformer.keys()):
        raise InputError(f"trainer.megatron.{fixed[0]}: comes from the config.json of {name}; remove it")


def micro_batches_at_once(trainer: Trainer, spec: ModelSpec, count: int) -> int:
    """How many of `count` micro-batches a pass without a gradient joins.

    That holds one layer's activations at a time, so several fit where an update has one. Every rank gets the same
    answer.
    """
    stages = trainer.parallel.pp
    fitting = min(4, spec.transformer["num_layers"] // stages)
    if trainer.recompute_activations or trainer.megatron.get("recompute_granularity"):  # an update holds less too
        fitting = min(fitting, 1 if spec.experts else 2)
    flowing = count // (8 * (stages - 1)) if stages > 1 else count  # or a pipeline is mostly filling and draining
    return max(1, min(fitting, flowing, JOINED_TOKENS // (trainer.micro_batch_tokens or JOINED_TOKENS)))


def quantized(spec: ModelSpec) -> set[str]:
    """The tensors that FP8 generation holds in FP8."""
    linear = (name for weight in spec.weights if weight.linear for name in weight.parts)
    return {name for name in linear if not (spec.unquantized and re.search(spec.unquantized, name))}


def multiplies_in_fp8(shape: Sequence[int], *, expert: bool) -> bool:
    """Whether the trainer's own layers multiply a rank's shard of this matrix in FP8.

    An expert has too few rows to pay for the rounding.
    """
    return not (expert or any(size % (4 * FP8_BLOCK) for size in shape))


def fp8_fraction(spec: ModelSpec, tp: int) -> float:
    """The fraction of the linear layers' weights that the trainer multiplies in FP8."""
    sizes = {True: 0, False: 0}
    for weight in (one for one in spec.weights if one.linear):
        own = [size // tp if axis == weight.split else size for axis, size in enumerate(weight.shape)]
        sizes[multiplies_in_fp8(own, expert=weight.expert is not None)] += math.prod(weight.shape)
    return sizes[True] / sum(sizes.values())


def _of_trainer(trainer: Trainer, spec: ModelSpec) -> Iterator[_Rule]:
    parallel = trainer.parallel
    yield from _tensor_parallel("trainer.parallel.tp", parallel.tp, spec)
    for count, what in _heads(spec):  # context parallelism trades a rank's heads for the other ranks' tokens
        yield "trainer.parallel: tp x cp", parallel.tp * parallel.cp, count, what
    yield "trainer.parallel.ep", parallel.ep, spec.experts, "experts"


def _of_generator(parallel: GeneratorParallel, spec: ModelSpec) -> Iterator[_Rule]:
    yield from _tensor_parallel("generator.parallel.tp", parallel.tp, spec)
    yield "generator.parallel.ep", parallel.ep, spec.experts, "experts"
    if spec.experts and parallel.ep == 1:
        yield (
            "generator.parallel.tp",
            parallel.tp,
            spec.transformer["moe_ffn_hidden_size"],
            "hidden features of an expert",
        )


def _tensor_parallel(key: str, size: int, spec: ModelSpec) -> Iterator[_Rule]:
    for count, what in _heads(spec):
        yield key, size, count, what
    for groups in sorted({spec.settings_of(number)["num_query_groups"] for number in spec.attending}):
        if size % groups:  # with a multiple, ranks share a head
            yield key, size, groups, "key-value heads"
    for weight in spec.weights:
        if weight.split is not None and isinstance(weight.place, int):
            for count in weight.sections if weight.split == 0 else weight.shape[1:2]:
                yield (
                    key,
                    size,
                    count,
                    "hidden features of the MLP" if "mlp" in weight.name else f"rows in {weight.name}",
                )


def _heads(spec: ModelSpec) -> Iterator[tuple[int, str]]:
    yield spec.transformer["num_attention_heads"], "attention heads"
    if spec.mamba:
        yield spec.transformer["mamba_num_groups"], "Mamba groups"
    elif spec.recurrent:
        yield spec.transformer["linear_num_key_heads"], "DeltaNet key heads"


def _check_blocks(parallel: GeneratorParallel, spec: ModelSpec) -> None:
    """Refuses a layout that cuts through an FP8 block.

    A block's scale cannot be shared between two ranks, or between two matrices that vLLM stacks.
    """
    names, groups = quantized(spec), spec.transformer["num_query_groups"]
    for weight in spec.weights:
        for name in names & weight.parts.keys():
            shape, axis, ranks = weight.parts[name], weight.split, parallel.tp
            if weight.expert is not None:
                axis, ranks = int("linear_fc2" in weight.name), parallel.tp // parallel.ep
            elif re.search(r"\.[kv]_proj\.", name):
                ranks = min(ranks, groups)
            if axis is not None and shape[axis] % (ranks * FP8_BLOCK):
                raise InputError(
                    f"generator.precision = fp8: with generator.parallel.tp = {parallel.tp}, a rank's shard of {name} "
                    f"is {shape[axis] // ranks} wide, and no multiple of {FP8_BLOCK}; change tp or ep, or use bf16"
                )
