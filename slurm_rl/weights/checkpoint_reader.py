"""Reads one whole parameter at a time from a checkpoint, in one process and without Megatron."""

from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from slurm_rl.config.schema import Trainer
from slurm_rl.errors import InputError
from slurm_rl.models.keys import Key, Keys
from slurm_rl.models.lora import Adapter, weight_id
from slurm_rl.models.peft import adapters_of
from slurm_rl.models.spec import ModelSpec
from slurm_rl.weights.lora import gain, initial_halves, merged
from slurm_rl.weights.tensors import ModelFiles, unstack


class CheckpointReader(dcp.DefaultLoadPlanner):
    """Reads one layer's tensor at a time from a checkpoint.

    Torch's own loader would take the tensor of all layers at once.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._files = folder, dcp.FileSystemReader(folder)
        metadata = self._files.read_metadata()
        self._files.set_up_storage_reader(metadata, is_coordinator=True)
        self._entries: dict[str, Any] = metadata.state_dict_metadata

    def read(self, key: Key) -> Tensor:
        if not (entry := self._entries.get(key.name)):
            raise InputError(f"{self._folder}: this checkpoint lacks {key.name}; choose another with --step")
        shape = entry.size[len(key.layer) :]
        self._whole = torch.empty(*[1] * len(key.layer), *shape, dtype=entry.properties.dtype)
        box = dcp.ChunkStorageMetadata(torch.Size([*key.layer, *[0] * len(shape)]), self._whole.shape)
        try:
            self._files.read_data(dcp.LoadPlan(create_read_items_for_chunk_list(key.name, entry, [box])), self).wait()
        except (OSError, RuntimeError, EOFError, UnpicklingError) as error:
            reason = f"{key.name} cannot be read ({error!r})"
            raise InputError(f"{self._folder}: {reason}; choose another with --step") from None
        return self._whole.view(shape)

    def halves(self, keys: Keys, adapter: Adapter) -> tuple[Tensor, Tensor]:
        """An adapter's A and B."""
        a, b = adapter.halves
        return self.read(keys.of(a)), self.read(keys.of(b))

    def lookup_tensor(self, index: Any) -> Tensor:
        return self._whole


def trained_tensors(
    files: ModelFiles, spec: ModelSpec, settings: Trainer, checkpoint: CheckpointReader | None, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors as the checkpoint has them, with adapters merged. What is frozen comes from `files`.

    Without a checkpoint they are those of step 0, which include the adapter that the run starts from.
    """
    keys, lora = Keys(spec), settings.lora
    adapters = adapters_of(spec, lora) if lora and (checkpoint or lora.adapter) else {}
    start = initial_halves(lora) if lora else None
    for weight in spec.weights:
        own = torch.float32 if weight.fp32 else dtype
        if checkpoint and settings.trains(weight.name):
            whole = checkpoint.read(keys.of(weight)).to(own)
        else:
            whole = files.block(weight, (0,) * len(weight.shape), weight.shape, own)
        if start and (adapter := adapters.get(weight_id(weight))):
            a, b = checkpoint.halves(keys, adapter) if checkpoint else start(adapter)
            whole = merged(whole, a.to(own), b.to(own), gain(adapter))
        yield from unstack(weight, whole).items()
