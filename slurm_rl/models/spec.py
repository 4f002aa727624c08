"""A model as plain data: what Megatron is to build, and where each Hugging Face tensor lies in it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from slurm_rl.config.schema import SCORE_HEAD, TOWER

ACTIVATIONS = "silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu2"  # as transformers names them
EMBEDDING = "embedding.word_embeddings.weight"

Shape = tuple[int, ...]
Rows = tuple[str, int, int]  # of a Hugging Face tensor: its name, the first row, and how many


def taking_turns(sections: Sequence[Rows], turns: int) -> tuple[Rows, ...]:
    """Interleaves rows: the first part of each section, then the second of each, and so on."""
    return tuple(
        (name, first + turn * count // turns, count // turns)
        for turn in range(turns)
        for name, first, count in sections
    )


@dataclass(frozen=True)
class Weight:
    """One Megatron parameter: one or several Hugging Face tensors, stacked by rows."""

    name: str  # in Megatron: within the layer, or within the model if `place` is not a layer
    parts: dict[str, Shape]
    place: int | Literal["first", "last"]  # the layer's number, or the pipeline stage
    split: int | None = None  # the axis that tensor parallelism divides
    groups: int | None = None  # the parts take turns this many times, rather than once per tensor-parallel rank
    order: tuple[Rows, ...] = ()  # where taking turns does not say how the rows lie
    expert: int | None = None  # then `name` has {} for its number
    fp32: bool = False  # whatever the precision of the run

    @property
    def rows(self) -> tuple[Rows, ...]:
        """What the whole parameter consists of, from top to bottom."""
        return self.order or taking_turns([(name, 0, shape[0]) for name, shape in self.parts.items()], self.groups or 1)

    @property
    def sections(self) -> list[int]:
        """Its rows, in stretches that tensor parallelism divides one by one."""
        counts = [shape[0] for shape in self.parts.values()]
        return counts if self.split == 0 and not (self.groups or self.order) else [sum(counts)]

    @property
    def shape(self) -> Shape:
        return sum(self.sections), *next(iter(self.parts.values()))[1:]

    @property
    def linear(self) -> bool:
        """Whether it is the matrix of a linear layer in attention or an MLP."""
        return "linear_" in self.name and self.name.endswith(".weight")


@dataclass(frozen=True)
class Norm:
    """The norms before each layer's attention and MLP, and before the head."""

    kind: Literal["rms", "layer"] = "rms"  # RMSNorm, or LayerNorm with a bias
    plus_one: bool = False  # it multiplies by 1 + its weight, as do the norms of queries and keys
    sandwich: bool = False  # attention and MLP have a second one on their output
    before: bool = True  # otherwise they have only that one


@dataclass(frozen=True)
class Head:
    """What becomes of the output matrix's products x: the logits are `scale * softcap * tanh(x / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True)
class MultiTokenHead:
    """A layer that predicts one token more. It is not trained, and can draft for speculative decoding."""

    layer: str  # how the names of its attention's and its MLP's tensors begin
    tensors: dict[str, Shape]  # the others


@dataclass(frozen=True)
class ModelSpec:
    transformer: dict[str, Any]  # arguments of Megatron's TransformerConfig
    vocab_size: int
    max_positions: int
    tied: bool
    rope_frequencies: tuple[float, ...]
    weights: tuple[Weight, ...]
    norm: Norm = Norm()
    activation: str = "silu"  # one of ACTIVATIONS
    head: Head = Head()
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what attention and MLP add to the residual stream
    windows: dict[int, int] = field(default_factory=dict)  # by layer, how many tokens a token sees, itself included
    window_rope_frequencies: tuple[float, ...] | None = None  # of the layers with a window, if they have their own
    recurrent: frozenset[int] = frozenset()  # the layers that have a Gated DeltaNet or Mamba-2 in place of attention
    spare: str | None = None  # a pattern for stored tensors that are not trained and not used
    unquantized: str | None = None  # a pattern for the linear layers that FP8 generation leaves alone
    vllm: dict[str, Any] = field(default_factory=dict)  # options that its server needs
    unrotated: frozenset[int] = frozenset()  # the layers without RoPE
    by_layer: dict[int, dict[str, Any]] = field(default_factory=dict)  # kv_channels, num_query_groups, softmax_scale
    keys_from: dict[int, int] = field(default_factory=dict)  # layers that attend to an earlier one's keys and values
    # How one tensor holds a layer's experts, if transformers loads them in no other form.
    fused_experts: Literal["stacked", "transposed", "interleaved", None] = None
    multi_token_head: MultiTokenHead | None = None

    @cached_property
    def layers(self) -> list[dict[str, Weight]]:
        """Each layer's weights by name. One expert stands for all."""
        layers: list[dict[str, Weight]] = [{} for _ in range(self.transformer["num_layers"])]
        for weight in self.weights:
            if isinstance(weight.place, int):
                layers[weight.place][weight.name] = weight
        return layers

    def has(self, number: int, start: str) -> bool:
        """Whether a layer has a weight whose name begins so."""
        return any(name.startswith(start) for name in self.layers[number])

    def settings_of(self, number: int) -> dict[str, Any]:
        """Megatron's settings as they hold in one layer."""
        return self.transformer | self.by_layer.get(number, {})

    @cached_property
    def attending(self) -> list[int]:
        """The layers that have attention."""
        return [at for at in range(len(self.layers)) if self.has(at, "self_attention.") and at not in self.recurrent]

    @property
    def mamba(self) -> bool:
        """Whether the recurrent layers are Mamba-2's."""
        return "mamba_num_heads" in self.transformer

    @property
    def biased(self) -> bool:
        """Whether every linear layer has a bias."""
        return any("self_attention.linear_proj.bias" in layer for layer in self.layers)

    @property
    def tensors(self) -> dict[str, Shape]:
        return {name: shape for weight in self.weights for name, shape in weight.parts.items()}

    @property
    def scores(self) -> bool:
        return self.weights[-1].name == SCORE_HEAD

    def scoring(self) -> "ModelSpec":
        """The same model with a head of one number in place of its vocabulary's, as a reward model or a critic has."""
        head = Weight(SCORE_HEAD, {SCORE_HEAD: (1, self.transformer["hidden_size"])}, "last")
        body = (weight for weight in self.weights if weight.name != "output_layer.weight")
        return replace(self, tied=False, weights=(*body, head))

    @property
    def experts(self) -> int:
        return self.transformer.get("num_moe_experts", 0)

    @property
    def gated(self) -> bool:
        """Whether the MLPs multiply the activation by a second projection, as in SwiGLU."""
        return all(len(weight.parts) == 2 for weight in self.weights if weight.name.endswith("linear_fc1.weight"))

    @cached_property
    def matrix_weights(self) -> int:
        """The number of weights that a token is multiplied by.

        The output head counts, tied or not. Embeddings and a vision tower do not.
        """
        active = self.transformer.get("moe_router_topk", 0)
        used = [one for one in self.weights if (one.expert or -1) < active and not one.name.startswith(TOWER)]
        used = [one for one in used if "embedding" not in one.name or (self.tied and one.name == EMBEDDING)]
        return sum(math.prod(weight.shape) for weight in used if len(weight.shape) == 2)

    def training_flops(self, length: int) -> int:
        """The FLOPs of one sequence's forward and backward pass, with causal attention and no recomputation."""
        return 6 * self.matrix_weights * length + int(self.attention_flops(length))

    def product_flops(self, tokens: int, predicted: int) -> int:
        """The FLOPs of a forward pass's products with weights, if only so many tokens reach the output head."""
        head = self.transformer["hidden_size"] * (1 if self.scores else self.vocab_size)
        return 2 * (self.matrix_weights - head) * tokens + 2 * head * predicted

    def attention_flops(self, length: float) -> float:
        """The part of `training_flops` in which tokens attend to each other."""
        widths = self._attention_widths.items()
        return 3 * sum(width * (length**2 - max(length - (window or length), 0) ** 2) for window, width in widths)

    @cached_property
    def _attention_widths(self) -> Counter[int | None]:
        """By window, the dimensions of a token's queries and outputs in all layers that have it."""
        widths = Counter[int | None]()
        for number in self.attending:
            shape = self.settings_of(number)
            query = shape.get("qk_head_dim", shape["kv_channels"]) + shape.get("qk_pos_emb_head_dim", 0)
            widths[self.windows.get(number)] += shape["num_attention_heads"] * (query + shape["kv_channels"])
        return widths

    def stage_of(self, weight: Weight, stages: int, chunks: Sequence[int] = ()) -> int:
        """The pipeline stage that holds a weight.

        `chunks` counts the layers that go to the stages in turn; without it, each has equally many.
        """
        if not isinstance(weight.place, int):
            return 0 if weight.place == "first" else stages - 1
        chunks = chunks or [self.transformer["num_layers"] // stages] * stages
        return [chunk % stages for chunk, count in enumerate(chunks) for _ in range(count)][weight.place]
