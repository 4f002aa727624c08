"""The replicas of one model, as the coordinator sees them over HTTP."""

import asyncio
import base64
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from slurm_rl.config.schema import WeightUpdate
from slurm_rl.coordinator.images import ImageProcessor
from slurm_rl.errors import PeerLost, RunError, Transient
from slurm_rl.types import REPLY_TYPE, Pixels, Placed, Reply, Sampling, read_reply

SLOTS = 2048  # the samples that a replica is asked for at a time
_GENERATE = "slurm_rl/generate"
_Take = Callable[[aiohttp.StreamReader], Awaitable[Any]]


def open_session(secret: str) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=600)
    headers = {"Authorization": f"Bearer {secret}"}
    return aiohttp.ClientSession(connector=connector, headers=headers, read_bufsize=2**20)  # it pauses less often


class Replica:
    def __init__(self, name: str, url: str, session: aiohttp.ClientSession, timeout_s: float, life: int = 0) -> None:
        self.name, self.life, self._url, self._session, self._timeout_s = name, life, url, session, timeout_s
        self.version = -1  # no sync yet
        self.serving = True  # may be given requests
        self.asleep = False
        self.lost: str | None = None  # why
        self.groups = 0  # running now
        self._drafts = np.zeros(2)
        self._calls: set[asyncio.Timeout] = set()
        self._slots = asyncio.Semaphore(SLOTS)  # for generating only: a sync must not queue behind that
        self._admitting = asyncio.Lock()  # or groups could each hold some slots, and all wait for more
        self._sending = asyncio.Lock()  # images go one request's at a time, so that none is dropped before its use

    async def generate(
        self,
        prompt: list[int],
        sampling: Sampling,
        images: Sequence[tuple[Placed, Pixels]] = (),
        prefill: str | None = None,
    ) -> Reply:
        replies: dict[int, Reply] = {}
        await self.generate_each(prompt, [sampling], replies, images, prefill)
        return replies[0]

    async def generate_each(
        self,
        prompt: list[int],
        samplings: Sequence[Sampling],
        replies: dict[int, Reply],
        images: Sequence[tuple[Placed, Pixels]] = (),
        prefill: str | None = None,
    ) -> None:
        """Asks in one request for the replies that are not yet in `replies`, and puts each there as it ends.

        With a `prefill`, which may be empty, the replica also decodes them: one coordinator would be slow.
        """
        wanted, slots = [at for at in range(len(samplings)) if at not in replies], 0
        if not wanted:  # the replica before was lost just after its last reply
            return

        async def take(stream: aiohttp.StreamReader) -> dict[str, Any]:
            nonlocal slots
            for left in reversed(range(len(wanted))):
                answer = await read_reply(stream.readexactly)
                replies[wanted[answer["index"]]] = self._reply(answer, version)
                if slots > left:
                    slots -= 1
                    self._slots.release()
            await stream.read()  # to its end, so that the connection can be used again
            return {}

        try:
            async with self._admitting:
                while slots < min(len(wanted), SLOTS):
                    await self._slots.acquire()
                    slots += 1
            version = self.version
            # With the salt, a new request never starts from a prefix that older weights computed.
            salt = f"version-{version}" if version >= 0 else None  # a hosted model's weights never change
            settings = [vars(samplings[at]) for at in wanted]
            request = {"prompt": prompt, "samplings": settings, "salt": salt, "prefill": prefill}
            await (self._with_images(request, images, take) if images else self._post(_GENERATE, request, take))
        finally:
            for _ in range(slots):
                self._slots.release()

    async def new_drafts(self) -> np.ndarray:
        """The drafts that it has checked since the last call, and their accepted tokens. A lost replica has none."""
        before = self._drafts
        with suppress(PeerLost):
            self._drafts = np.array(await self._post("slurm_rl/drafts", {}))
        return self._drafts - before

    async def parse(self, request: dict[str, Any]) -> dict[str, Any]:
        return await self._post("parse", request)

    async def ask(self, route: str, request: dict[str, Any]) -> Any:
        """A hosted model's answer."""
        async with self._slots:
            return await self._post(f"slurm_rl/{route}", request)

    async def connect(self, offers: list[Any], first_rank: int, size: int, sync_group: int = 0) -> list[Any]:
        request = {"offers": offers, "first_rank": first_rank, "size": size, "sync_group": sync_group}
        return await self._call("connect", json.dumps(request))

    async def receive(self, version: int, update: WeightUpdate = "drain") -> list[Any]:
        """Take the trainer's broadcast, and return each worker's checksums. For `drain`, no request may be running."""
        if update != "drain":
            await self._post("pause?mode=keep&clear_cache=false", {})
        checksums = await self._call("receive")
        if why_broken(checksums):
            return checksums  # and it stays paused, until a sync succeeds
        if (
            update == "recompute"
            and not (await self._post("reset_prefix_cache?reset_running_requests=true", {}))["success"]
        ):
            raise RunError(f"{self.name} could not clear its cache, which holds the old weights' results")
        self.version = version
        if update != "drain":
            await self._post("resume", {})
        return checksums

    async def load(self, step: int) -> None:
        """Has it read the weights of a step that is being evaluated, and then serve them."""
        self.serving = False
        await self._call("load", str(step))
        self.version, self.serving = step, not self.lost

    async def sleep(self) -> None:
        """Gives up its GPUs' memory, and drops its weights, which the next sync replaces. No request may be running."""
        if not self.asleep:
            await self._post("sleep?level=2", {})
        self.asleep = True

    async def wake(self, *, cache: bool) -> None:
        """Takes back the memory for its weights or, after that, for its cache."""
        if self.asleep:
            await self._post(f"wake_up?tags={'kv_cache' if cache else 'weights'}", {})
            self.asleep = not cache

    async def disconnect(self) -> None:
        await self._call("disconnect")

    async def ping(self) -> None:
        await self._call("ping")

    def drop(self, why: str) -> None:
        """Marks the replica as lost. Every call to it, running or later, raises PeerLost."""
        if self.lost is None:
            self.lost, self.serving = why, False
            for call in self._calls:
                if not call.expired():
                    call.reschedule(0)

    def _reply(self, answer: dict[str, Any], version: int) -> Reply:
        tokens, logprobs, reason = answer["tokens"], answer["logprobs"], answer["finish_reason"]
        if reason not in ("stop", "length"):
            raise PeerLost(f"{self.name} ended a request early: {reason}")
        if len(logprobs) != len(tokens) or not np.isfinite(np.frombuffer(logprobs, np.float32)).all():
            raise RunError(f"{self.name} returned tokens without log-probs; its weights may hold NaN")
        return Reply(tokens, logprobs, reason == "length", version, answer["experts"], answer["text"])

    async def _with_images(self, request: dict[str, Any], images: Sequence[tuple[Placed, Pixels]], take: _Take) -> None:
        """Makes a request that names images, and sends those that the replica lacks, once for all of a group."""
        request = request | {"images": [(one.image.key, one.start, one.end) for one, _ in images]}
        contents = {one.image.key: pixels.content for one, pixels in images}
        while "missing" in await self._post(_GENERATE, request, take):
            async with self._sending:
                if lacking := await self._post("slurm_rl/lacking", {"keys": list(contents)}):
                    sent = {key: base64.b64encode(contents[key]).decode() for key in lacking}
                    await self._post("slurm_rl/images", {"pixels": list(sent.items()), "needed": len(contents)})

    async def _call(self, method: str, *arguments: str) -> list[Any]:
        return (await self._post("collective_rpc", {"method": f"slurm_rl_{method}", "args": arguments}))["results"]

    async def _post(self, route: str, body: dict[str, Any], take: _Take | None = None) -> Any:
        """The answer's JSON, or what `take` makes of a stream of replies."""
        if self.lost:
            raise PeerLost(self.lost)
        url, limit = f"{self._url}/{route}", asyncio.timeout(self._timeout_s)
        try:
            async with limit:
                self._calls.add(limit)
                async with self._session.post(url, json=body, timeout=aiohttp.ClientTimeout()) as answer:
                    if answer.status != 200:
                        kind = PeerLost if answer.status >= 500 or answer.status == 401 else RunError
                        raise kind(f"{self.name} answered /{route} with {answer.status}: {(await answer.text())[:500]}")
                    if take and answer.content_type == REPLY_TYPE:
                        return await take(answer.content)
                    return await answer.json(content_type=None)  # None if it is empty
        except (aiohttp.ClientError, asyncio.IncompleteReadError) as error:
            raise PeerLost(f"{self.name} at {self._url} cannot be reached: {error}") from None
        except TimeoutError:
            if self.lost:
                raise PeerLost(self.lost) from None
            within = f"timeouts.step_s = {self._timeout_s:g} s"
            raise Transient(f"{self.name} did not answer /{route} within {within}; read its log") from None
        finally:
            self._calls.discard(limit)


def why_broken(answers: list[Any]) -> str | None:
    """Why a sync group broke, from the answers of a replica's workers or of the trainer's stages."""
    return next((answer["broken"] for answer in answers if isinstance(answer, dict)), None)


@dataclass(frozen=True)
class Pool:
    replicas: list[Replica]
    images: ImageProcessor | None = None

    @property
    def serving(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.serving]

    @contextmanager
    def least_busy(self) -> Iterator["_Route"]:
        route = _Route(self)
        try:
            yield route
        finally:
            route.move(None)

    async def draft_metrics(self) -> dict[str, float]:
        """The tokens that a step with a draft has given a request since the last call, on the first eight replicas."""
        drafts, accepted = sum(await asyncio.gather(*(one.new_drafts() for one in self.serving[:8])), np.zeros(2))
        return {"acceptance_length": float(1 + accepted / drafts)} if drafts else {}

    async def generate(self, prompt: list[int], sampling: Sampling) -> Reply:
        with self.least_busy() as one:
            return await one.generate(prompt, sampling)

    async def ask(self, route: str, request: dict[str, Any]) -> Any:
        with self.least_busy() as one:
            return await one.call(lambda replica: replica.ask(route, request))


class _Route:
    """Keeps a group's requests on one replica, and takes them to another if that one is lost."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._replica: Replica | None = None

    async def generate(
        self, prompt: list[int], sampling: Sampling, images: Sequence[Placed] = (), prefill: str | None = None
    ) -> Reply:
        ready = await self._with_pixels(images)
        return await self.call(lambda replica: replica.generate(prompt, sampling, ready, prefill))

    async def generate_group(
        self,
        prompt: list[int],
        samplings: Sequence[Sampling],
        images: Sequence[Placed] = (),
        prefill: str | None = None,
    ) -> list[Reply]:
        """If the replica is lost, another generates only the replies that had not ended."""
        ready, replies = await self._with_pixels(images), dict[int, Reply]()
        await self.call(lambda replica: replica.generate_each(prompt, samplings, replies, ready, prefill))
        return [replies[at] for at in range(len(samplings))]

    async def _with_pixels(self, images: Sequence[Placed]) -> list[tuple[Placed, Pixels]]:
        processor = self._pool.images
        coming = [asyncio.wrap_future(processor.submit(one.image)) for one in images] if processor else []
        return list(zip(images, [await asyncio.shield(one) for one in coming], strict=True))  # others wait for them too

    async def parse(self, request: dict[str, Any]) -> dict[str, Any]:
        return await self.call(lambda replica: replica.parse(request))

    async def call[T](self, call: Callable[[Replica], Awaitable[T]]) -> T:
        while True:
            if not (self._replica and self._replica.serving):
                self.move(min(self._pool.serving, key=lambda replica: replica.groups, default=None))
            if not (replica := self._replica):
                await asyncio.sleep(0.2)
                continue
            try:
                return await call(replica)
            except PeerLost as error:
                replica.drop(str(error))

    def move(self, to: Replica | None) -> None:
        for replica, change in (self._replica, -1), (to, 1):
            if replica:
                replica.groups += change
        self._replica = to
