"""The generator's end of the weight sync. vLLM mixes this class into each worker; /collective_rpc calls it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from slurm_rl.generator import compat
from slurm_rl.models import load_spec
from slurm_rl.program import Program
from slurm_rl.weights import transfer
from slurm_rl.weights.link import Checksum, Link
from slurm_rl.weights.plan import Bucket, check_offer
from slurm_rl.weights.store import join_store


class Receiver:
    # `self` is vLLM's worker. It refuses an extension that shares a name with it, hence the prefixes.

    def slurm_rl_connect(self: Any, request: str) -> None:
        """`request` holds each trainer stage's offer, and this replica's place among the receivers."""
        with _reporting() as program:
            fields, timeout_s = json.loads(request), program.config.timeouts.sync_s
            offers = fields["offers"]
            self.slurm_rl_plan = [Bucket(**bucket) for offer in offers for bucket in offer["buckets"]]
            offered = (item for bucket in self.slurm_rl_plan for item in bucket.tensors.items())
            check_offer(offered, load_spec(program.inputs.model).tensors)
            self.slurm_rl_dtype = getattr(torch, offers[0]["dtype"])
            rank, size = fields["first_rank"] + self.rank, fields["size"]
            self.slurm_rl_links = [
                Link(join_store(offer["address"], timeout_s), rank, size, self.device, timeout_s) for offer in offers
            ]

    def slurm_rl_receive(self: Any) -> list[str]:
        """Returns the checksum of what came from each stage."""
        with _reporting():
            checksums = [Checksum() for _ in self.slurm_rl_links]
            tensors = transfer.receive(
                self.slurm_rl_links,
                self.slurm_rl_plan,
                lambda size: torch.empty(size, dtype=self.slurm_rl_dtype, device=self.device),
                checksums,
            )
            self.reload_weights(weights_iterator=tensors)  # model.load_weights fails on layers that were repacked
            compat.after_reload(self)
            return [checksum.digest() for checksum in checksums]

    def slurm_rl_disconnect(self: Any) -> None:
        for link in self.slurm_rl_links:
            link.close()


@contextmanager
def _reporting() -> Iterator[Program]:
    """vLLM answers a worker's exception with a bare 500, while the trainer waits in its broadcast."""
    program = Program.from_environment()
    try:
        yield program
    except Exception as error:
        program.report(error)
        raise
