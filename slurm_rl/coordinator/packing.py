"""From scored episodes to each data-parallel rank's micro-batches."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slurm_rl.errors import RunError
from slurm_rl.rundir.batch import Pack, Update
from slurm_rl.types import TEACHER, Episode, Image, Pixels, TrainingSample, array_from_text


class _Sequence(NamedTuple):
    sample: TrainingSample
    episode: Episode


# Keeps a rank that has nothing to do in step with the others. None of it is trained on.
_FILLER = _Sequence(TrainingSample([0, 0], [], []), Episode([]))
_OPEN_BINS = 64  # looking through all would take quadratic time
_NO_EXPERTS = (
    "trainer.router.replay: a reply came without its experts; turn it off for batches that were saved "
    "without it, and leave generator.vllm.moe_backend unset"
)


def for_router(episodes: Sequence[Episode], *, replay: bool) -> Sequence[Episode]:
    """The episodes with the generator's choice of experts, or without it. A saved batch may have either."""
    routed = [bool(sample.experts) for episode in episodes for sample in episode.samples]
    if replay and not all(routed):
        raise RunError(_NO_EXPERTS)
    if replay or not any(routed):
        return episodes
    return [replace(one, samples=[replace(sample, experts=None) for sample in one.samples]) for one in episodes]


def pack_batch(episodes: Sequence[Episode], batch_size: int, *sizes: int, **kinds: Any) -> list[list[Update]]:
    """As `pack_updates`, with an update for every `batch_size` episodes."""
    return pack_updates(list(itertools.batched(episodes, batch_size)), *sizes, **kinds)


def pack_updates(
    updates: Sequence[Sequence[Episode]],
    ranks: int,
    max_tokens: int,
    *,
    penalised: bool = True,
    paired: bool = False,
    pixels: Mapping[Image, Pixels] | None = None,
) -> list[list[Update]]:
    """For each rank, its micro-batches in each update.

    Unless they are `penalised` for their KL, samples without an advantage have no gradient, and get micro-batches of
    their own that come last. If episodes are `paired`, the two samples of each follow each other in one micro-batch.
    """
    shards: list[list[Update]] = [[] for _ in range(ranks)]
    episodes = list(itertools.chain(*updates))
    samples = [sample for episode in episodes for sample in episode.samples]
    routed = next((array_from_text(one.experts).shape[1:] for one in samples if one.experts), None)
    taught = next((array_from_text(one.teacher).shape[1] for one in samples if one.teacher), 0)
    pack = partial(_pack, routed=routed, divided=len(samples) > len(episodes), taught=taught, pixels=pixels)
    for update in updates:
        moving, idle = list[list[_Sequence]](), list[list[_Sequence]]()  # of what has to stay together
        for episode in update:
            part = moving if (penalised or episode.advantage) and not episode.masked else idle
            own = [_Sequence(sample, episode) for sample in episode.samples]
            part += [own] if paired else [[one] for one in own]
        for shard in shards:
            shard.append([])
        for part in filter(None, (moving, idle)):
            prompts = [(own[0].sample.prompt, own[0].sample.images[:1]) for own in part]
            lengths = [sum(one.sample.tokens for one in own) for own in part]
            shared = [0] + [len(prompt[0]) * (prompt == before) for before, prompt in itertools.pairwise(prompts)]
            for shard, bins in zip(shards, balance(lengths, ranks, max_tokens, shared), strict=True):
                shard[-1] += [pack([one for index in some for one in part[index]] or [_FILLER]) for some in bins]
    return shards


def balance(lengths: Sequence[int], ranks: int, max_tokens: int, shared: Sequence[int] = ()) -> list[list[list[int]]]:
    """Indices by rank and bin: equally many bins for each rank, about equally full, none over `max_tokens`.

    `shared` is the length of a sequence's prompt, where the one before has the same. Such a group is kept together
    as far as possible, since the trainer computes a prompt once for each pack.
    """
    assert max(lengths) <= max_tokens
    groups = list(itertools.accumulate(not count for count in shared or [0] * len(lengths)))
    prompts = dict(zip(groups, shared, strict=False))
    order = sorted(range(len(lengths)), key=lambda at: (groups[at] if prompts.get(groups[at]) else 0, -lengths[at]))

    def work(members: list[int]) -> int:
        repeats = (prompts[groups[at]] for before, at in itertools.pairwise(members) if groups[before] == groups[at])
        return sum(lengths[at] for at in members) - sum(repeats)

    fit = partial(_first_fit, order, lengths)
    count = math.ceil(len(fit(max_tokens)) / ranks) * ranks
    sizes = range(max_tokens, 0, -1 - max_tokens // 512)[::-1]
    bins = fit(sizes[bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=lambda size: len(fit(size)) <= count)])
    weighed = sorted(((work(one), one) for one in map(sorted, bins + [[]] * (count - len(bins)))), reverse=True)
    shards: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for turn in itertools.batched(weighed, ranks):  # the fullest bin goes to the rank that has least so far
        for rank, (tokens, members) in zip(sorted(range(ranks), key=loads.__getitem__), turn, strict=True):
            shards[rank].append(members)
            loads[rank] += tokens
    return shards


def _first_fit(order: list[int], lengths: Sequence[int], size: int) -> list[list[int]]:
    """Puts each sequence into the first bin with room. A sequence over `size` gets a bin to itself."""
    bins, rooms, first, shortest = list[list[int]](), list[int](), 0, min(lengths)
    for index in order:
        length = lengths[index]
        while first < len(bins) and (rooms[first] < shortest or first < len(bins) - _OPEN_BINS):
            first += 1
        for at in range(first, len(bins)):
            if rooms[at] >= length:
                bins[at].append(index)
                rooms[at] -= length
                break
        else:
            bins.append([index])
            rooms.append(size - length)
    return bins


def _pack(
    sequences: list[_Sequence],
    routed: tuple[int, ...] | None,
    divided: bool,
    taught: int,
    pixels: Mapping[Image, Pixels] | None,
) -> Pack:
    lengths = [sample.tokens for sample, _ in sequences]
    tokens_T, loss_mask_T, logprobs_T, advantages_T = (
        np.zeros(sum(lengths), kind) for kind in (np.int32, bool, np.float32, np.float32)
    )
    teacher_TK = np.zeros((sum(lengths), taught), TEACHER)
    for (sample, episode), length, end in zip(sequences, lengths, itertools.accumulate(lengths), strict=True):
        reply = slice(end - len(sample.reply), end)
        tokens_T[end - length : reply.start], tokens_T[reply] = sample.prompt, sample.reply
        loss_mask_T[reply] = not episode.masked and (sample.loss_mask or True)
        logprobs_T[reply], advantages_T[reply] = sample.logprobs or 0, episode.advantage
        if sample.teacher:
            teacher_TK[reply] = array_from_text(sample.teacher)
    experts_TLK = np.concatenate([_experts(sample, routed) for sample, _ in sequences]) if routed else None
    pack = Pack(np.array(lengths, np.int32), tokens_T, loss_mask_T, logprobs_T, advantages_T, experts_TLK)
    if taught:
        pack = replace(pack, teacher_ids_TK=teacher_TK["id"], teacher_logprobs_TK=teacher_TK["logprob"])
    if pixels:
        pack = _with_images(pack, [sample for sample, _ in sequences], pixels)
    if not divided:
        return pack
    parts = [sample.trained_tokens / max(episode.length, 1) for sample, episode in sequences]
    return replace(pack, episode_fraction_T=np.repeat(np.array(parts, np.float32), lengths))


def _with_images(pack: Pack, samples: list[TrainingSample], pixels: Mapping[Image, Pixels]) -> Pack:
    image_T, row_T = np.zeros(len(pack.tokens_T), np.int64), np.zeros_like(pack.tokens_T)
    position_T3 = np.concatenate([np.arange(sample.tokens, dtype=np.int32) for sample in samples])[:, None].repeat(3, 1)
    for sample, end in zip(samples, pack.lengths_S.cumsum().tolist(), strict=True):
        for one in sample.images:
            start = end - sample.tokens + one.start
            places_N = start + np.flatnonzero(
                pack.tokens_T[start : start + one.end - one.start] == pack.tokens_T[start]
            )
            image_T[places_N], row_T[places_N] = one.image.key, np.arange(len(places_N))
            if columns := pixels[one.image].columns:  # the text after it counts on from the grid's longer side
                grid_N3 = np.stack([0 * places_N, *np.divmod(row_T[places_N], columns)], axis=1)
                position_T3[places_N] = position_T3[start] + grid_N3
                position_T3[places_N[-1] + 1 : end] -= len(places_N) - grid_N3.max() - 1
    own = {one.image.key: pixels[one.image].content for sample in samples for one in sample.images}
    counted = next(iter(pixels.values())).columns
    return replace(pack, image_T=image_T, image_row_T=row_T, position_T3=position_T3 if counted else None, pixels=own)


def _experts(sample: TrainingSample, shape: tuple[int, ...]) -> np.ndarray:
    experts_TLK = np.full((sample.tokens, *shape), -1, np.int16)
    if sample.experts:
        experts_TLK[:-1] = array_from_text(sample.experts)  # the last token was only sampled, and never passed through
        if not experts_TLK[:-1].any():  # a kernel that reports none leaves zeros
            raise RunError(_NO_EXPERTS)
    return experts_TLK
