"""Gathers, from the ranks of a pipeline stage, what each vLLM worker is sent."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slurm_rl.config.schema import GeneratorParallel
from slurm_rl.models.lora import weight_id
from slurm_rl.models.spec import ModelSpec, Weight
from slurm_rl.trainer.ranks import Ranks
from slurm_rl.weights.plan import Bucket
from slurm_rl.weights.shards import WorkerShard, pack, shard_of
from slurm_rl.weights.tensors import unstack

Flats = list[Tensor | None]  # a bucket as each position gets it, which may be not at all
Stack = tuple[Weight, Callable[[], Tensor]]  # the first of some weights, and what gives this rank's shards of all


class Packer:
    """Yields each bucket for the positions that this rank serves. All ranks of the stage must run it to its end.

    Dense weights are gathered whole, and then cut. Experts are cut by their owners, which exchange the parts at once.
    What depends on the number of experts is worked out here, and not at every sync.
    """

    def __init__(
        self,
        stacker: Callable[[Sequence[Weight]], Callable[[], Tensor]],
        spec: ModelSpec,
        ranks: Ranks,
        dtype: torch.dtype,
        plan: list[Bucket],
        replica: GeneratorParallel,
        served: Sequence[Sequence[int]],
    ) -> None:
        """`plan` has this stage's buckets, and `served` the positions of each of its ranks."""
        self._stacker, self._ranks, self._experts_a_rank = stacker, ranks, spec.experts // ranks.parallel.ep
        self._allocate = partial(torch.empty, dtype=dtype, device=ranks.device)
        self._shard_of = partial(shard_of, spec, replica)
        index, by_id = dist.get_rank() % len(served), {weight_id(weight): weight for weight in spec.weights}
        # A group's ranks are neighbours. It takes part only if one of them serves a position.
        gathers = any(served[index - ranks.tp :][: ranks.parallel.tp])
        self._own, self._turns = served[index], list(zip_longest(*served[index - ranks.ep :][: ranks.parallel.ep]))
        self._steps: list[Callable[[], Flats]] = []
        for bucket in plan:
            weights = [by_id[name] for name in bucket.tensors if name in by_id]
            shards = [self._shard_of(position, weights) for position in self._own]
            if bucket.per_expert and self._turns:
                self._steps.append(self._of_experts(weights, shards))
            elif gathers and not bucket.per_expert:
                self._steps.append(partial(self._dense, [(one, stacker([one])) for one in weights], shards))

    @torch.no_grad()
    def __iter__(self) -> Iterator[Flats]:
        for step in self._steps:
            yield step()

    def _dense(self, weights: list[Stack], shards: list[WorkerShard]) -> Flats:
        wholes: dict[str, Tensor] = {}
        for weight, stack in weights:
            wholes |= unstack(weight, self._whole(weight, stack()[0]), copy=False)
        return [pack(wholes, shard) for shard in shards]

    def _whole(self, weight: Weight, own: Tensor) -> Tensor:
        if (tp := self._ranks.parallel.tp) == 1 or weight.split is None:
            return own
        shards = [torch.empty_like(own) for _ in range(tp)]
        dist.all_gather(shards, own, group=parallel_state.get_tensor_model_parallel_group())
        sizes = [len(own) * section // sum(weight.sections) for section in weight.sections]
        sections = zip(*(shard.split(sizes) for shard in shards), strict=True)
        return torch.cat([block for section in sections for block in section], weight.split)

    def _of_experts(self, weights: list[Weight], shards: list[WorkerShard]) -> Callable[[], Flats]:
        kinds = defaultdict[str, list[Weight]](list)  # this rank's experts' weights, by their name within an expert
        sizes = [[0] * self._ranks.parallel.ep for _ in self._turns]  # of what comes from each owner, in each turn
        for weight in weights:
            owner = (weight.expert or 0) // self._experts_a_rank
            if owner == self._ranks.ep:
                kinds[weight.name].append(weight)
            for coming, shard in zip(sizes, shards, strict=False):
                coming[owner] += sum(math.prod(shard[name].shape) for name in weight.parts if name in shard)
        experts, cuts = list(zip(*kinds.values(), strict=True)), {}
        names = [name for own in kinds.values() for name in own[0].parts]  # of the stacks
        for position in {one for turn in self._turns for one in turn if one is not None}:
            kept = {at: shard for at, expert in enumerate(experts) if (shard := self._shard_of(position, expert))}
            if kept:  # a worker's experts follow each other, and are all cut alike
                slices = dict(zip(names, kept[min(kept)].values(), strict=True))
                cuts[position] = slice(min(kept), max(kept) + 1), slices
        return partial(self._exchange, [(own[0], self._stacker(own)) for own in kinds.values()], cuts, sizes)

    def _exchange(
        self, kinds: list[Stack], cuts: dict[int, tuple[slice, WorkerShard]], sizes: list[list[int]]
    ) -> Flats:
        stacks: dict[str, Tensor] = {}
        for first, stack in kinds if cuts else ():
            by_rows = unstack(first, stack().movedim(0, 1), copy=False)
            stacks |= {name: part.movedim(1, 0) for name, part in by_rows.items()}
        parts: dict[int | None, Tensor | None] = {
            position: pack({name: stack[kept] for name, stack in stacks.items()}, shard)
            for position, (kept, shard) in cuts.items()
        }
        if self._ranks.parallel.ep == 1:
            return [parts.get(position) for position in self._own]
        flats, nothing, group = Flats(), self._allocate(0), parallel_state.get_expert_model_parallel_group()
        for turn, coming in zip(self._turns, sizes, strict=True):
            going = [nothing if (part := parts.get(position)) is None else part for position in turn]
            flat_N = self._allocate(sum(coming))
            dist.all_to_all_single(flat_N, torch.cat(going), coming, [part.numel() for part in going], group=group)
            flats.append(flat_N if flat_N.numel() else None)
        return flats[: len(self._own)]
