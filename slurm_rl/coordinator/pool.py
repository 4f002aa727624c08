"""The replicas of one model, as the coordinator sees them over HTTP."""

import asyncio
import base64
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from slurm_rl.config.schema import WeightUpdate
from slurm_rl.coordinator.images import ImageProcessor
from slurm_rl.errors import PeerLost, RunError, Transient
from slurm_rl.types import REPLY_TYPE, Pixels, Placed, Reply, Sampling, reply_from_bytes


def open_session(secret: str) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=600)
    return aiohttp.ClientSession(connector=connector, headers={"Authorization": f"Bearer {secret}"})


class Replica:
    def __init__(self, name: str, url: str, session: aiohttp.ClientSession, timeout_s: float, life: int = 0) -> None:
        self.name, self.life, self._url, self._session, self._timeout_s = name, life, url, session, timeout_s
        self.version = -1  # no sync yet
        self.serving = True  # may be given requests
        self.asleep = False
        self.lost: str | None = None  # why
        self.groups = 0  # running now
        self._calls: set[asyncio.Timeout] = set()
        self._slots = asyncio.Semaphore(2048)  # for generating only: a sync must not queue behind that
        self._sending = asyncio.Lock()  # images go one request's at a time, so that none is dropped before its use

    async def generate(
        self,
        prompt: list[int],
        sampling: Sampling,
        images: Sequence[tuple[Placed, Pixels]] = (),
        prefill: str | None = None,
    ) -> Reply:
        """With a `prefill`, which may be empty, the replica also decodes the reply: one coordinator would be slow."""
        async with self._slots:
            version = self.version
            # With the salt, a new request never starts from a prefix that older weights computed.
            request = {"prompt": prompt, "sampling": vars(sampling), "salt": f"version-{version}", "prefill": prefill}
            answer = await (self._with_images(request, images) if images else self._post("slurm_rl/generate", request))
        tokens, logprobs, reason = answer["tokens"], answer["logprobs"], answer["finish_reason"]
        if reason not in ("stop", "length"):
            raise PeerLost(f"{self.name} ended a request early: {reason}")
        if len(logprobs) != len(tokens) or not np.isfinite(logprobs).all():
            raise RunError(f"{self.name} returned tokens without log-probs; its weights may hold NaN")
        return Reply(tokens, logprobs, reason == "length", version, answer["experts"], answer["text"])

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

    async def _with_images(self, request: dict[str, Any], images: Sequence[tuple[Placed, Pixels]]) -> Any:
        """Makes a request that names images, and sends those that the replica lacks, once for all of a group."""
        request = request | {"images": [(one.image.key, one.start, one.end) for one, _ in images]}
        contents = {one.image.key: pixels.content for one, pixels in images}
        while "missing" in (answer := await self._post("slurm_rl/generate", request)):
            async with self._sending:
                if lacking := await self._post("slurm_rl/lacking", {"keys": list(contents)}):
                    sent = {key: base64.b64encode(contents[key]).decode() for key in lacking}
                    await self._post("slurm_rl/images", {"pixels": list(sent.items()), "needed": len(contents)})
        return answer

    async def _call(self, method: str, *arguments: str) -> list[Any]:
        return (await self._post("collective_rpc", {"method": f"slurm_rl_{method}", "args": arguments}))["results"]

    async def _post(self, route: str, body: dict[str, Any]) -> Any:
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
                    if answer.content_type == REPLY_TYPE:
                        return reply_from_bytes(await answer.read())
                    return await answer.json(content_type=None)  # None if it is empty
        except aiohttp.ClientError as error:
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
        processor = self._pool.images
        coming = [asyncio.wrap_future(processor.submit(one.image)) for one in images] if processor else []
        ready = list(
            zip(images, [await asyncio.shield(one) for one in coming], strict=True)
        )  # others wait for them too
        return await self.call(lambda replica: replica.generate(prompt, sampling, ready, prefill))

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
