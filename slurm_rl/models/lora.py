"""Low-rank adapters as weights of their own. A linear layer's matrix W acts as W + scale x B A.

Megatron stacks matrices such as q, k and v. A new adapter gives them one A. One from PEFT has an A for each, which
are stacked too; B is then zero, and stays so, wherever one matrix's rows meet another's A.
"""

from collections import Counter
from dataclasses import dataclass, replace

from slurm_rl.models.spec import ModelSpec, Weight


@dataclass(frozen=True)
class Pair:
    """One A and its B, which adapt these Hugging Face tensors."""

    parts: tuple[str, ...]
    rank: int
    scale: float
    key: str | None = None  # of its module in PEFT's file, if it starts from one
    expert: int | None = None  # its index there, if that module holds all experts
    interleaved: bool = False  # there, the rows of gate and up take turns


@dataclass(frozen=True)
class Adapter:
    """The adapter of one Megatron parameter. Its pairs lie side by side, and may leave some of the rank unused."""

    weight: Weight
    pairs: tuple[Pair, ...]
    rank: int

    @property
    def halves(self) -> tuple[Weight, Weight]:
        return adapters(self.weight, self.rank)

    @property
    def spans(self) -> list[tuple[Pair, slice]]:
        """Each pair, with its rows of A, which are its columns of B."""
        starts = [sum(pair.rank for pair in self.pairs[:number]) for number in range(len(self.pairs))]
        return [(pair, slice(start, start + pair.rank)) for pair, start in zip(self.pairs, starts, strict=True)]


def adapters(weight: Weight, rank: int) -> tuple[Weight, Weight]:
    """The LoRA matrices A and B of a weight W. Tensor parallelism divides the one along the divided axis of W."""
    module, split = weight.name.removesuffix("weight"), weight.split
    a_parts = {f"{weight_id(weight)}.lora_a": (rank, weight.shape[1])}
    b_parts = {name: (shape[0], rank) for name, shape in weight.parts.items()}
    return (
        Weight(f"{module}lora_a", {**a_parts}, weight.place, 1 if split == 1 else None, expert=weight.expert),
        replace(weight, name=f"{module}lora_b", parts={**b_parts}, split=0 if split == 0 else None),
    )


def weight_id(weight: Weight) -> str:
    """A name that no other weight of the model has."""
    return next(iter(weight.parts))


def adaptable(spec: ModelSpec) -> list[Weight]:
    """The matrices of attention and the MLPs. PEFT refuses an adapter on the output of a Mamba layer."""
    linear = (weight for weight in spec.weights if weight.linear and isinstance(weight.place, int))
    return [weight for weight in linear if not weight_id(weight).endswith("mixer.out_proj.weight")]


def new_adapters(spec: ModelSpec, rank: int, scale: float) -> dict[str, Adapter]:
    """By `weight_id`."""
    return {weight_id(one): Adapter(one, (Pair(tuple(one.parts), rank, scale),), rank) for one in adaptable(spec)}


def stacked_adapters(spec: ModelSpec, pairs: list[Pair]) -> dict[str, Adapter]:
    """The adapters that hold these pairs, by `weight_id`.

    A checkpoint stacks a parameter's layers, so it has the same rank in all. Each layer has at least one adapter, even
    an empty one, since the optimiser needs a parameter on every pipeline stage.
    """
    weights, by_part, ranks = adaptable(spec), {pair.parts[0]: pair for pair in pairs}, Counter[str]()
    own = [tuple(by_part[part] for part in weight.parts if part in by_part) for weight in weights]
    firsts = {weight.place: weight for weight in reversed(weights) if weight.expert is None}
    for weight, held in zip(weights, own, strict=True):
        least = int(firsts.get(weight.place) is weight)
        ranks[weight.name] = max(ranks[weight.name], sum(pair.rank for pair in held), least)
    found = (Adapter(weight, held, ranks[weight.name]) for weight, held in zip(weights, own, strict=True))
    return {weight_id(adapter.weight): adapter for adapter in found if adapter.rank}
