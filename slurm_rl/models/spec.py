"""A model as plain data: what Megatron is to build, and where each Hugging Face tensor lies in it."""

from dataclasses import dataclass
from typing import Any, Literal

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Weight:
    """One Megatron parameter: one or several Hugging Face tensors, stacked by rows."""

    name: str  # in Megatron: within the layer, or within the model if `place` is not a layer
    parts: dict[str, Shape]
    place: int | Literal["first", "last"]  # the layer's number, or the pipeline stage
    split: int | None = None  # the axis that tensor parallelism divides
    groups: int | None = None  # the parts take turns this many times, rather than once per tensor-parallel rank


@dataclass(frozen=True)
class ModelSpec:
    transformer: dict[str, Any]  # arguments of Megatron's TransformerConfig
    vocab_size: int
    max_positions: int
    tied: bool
    rope_frequencies: tuple[float, ...]
    weights: tuple[Weight, ...]

    @property
    def tensors(self) -> dict[str, Shape]:
        return {name: shape for weight in self.weights for name, shape in weight.parts.items()}

    def stage_of(self, weight: Weight, stages: int) -> int:
        if isinstance(weight.place, int):
            return weight.place // (self.transformer["num_layers"] // stages)
        return 0 if weight.place == "first" else stages - 1
