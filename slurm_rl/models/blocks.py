"""The parts of a decoder that families share. A family's file puts them together."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from slurm_rl.models import rope
from slurm_rl.models.spec import ACTIVATIONS, EMBEDDING, Head, ModelSpec, Norm, Shape, Weight

Settings = dict[str, Any]

EXPERT = "mlp.experts.local_experts.{}"  # Megatron's name for one
_OTHER_NORMS = "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps"


def require(hf: Settings, **values: Any) -> None:
    """Refuses a config.json that sets one of these keys otherwise."""
    for key, value in values.items():
        if hf.get(key, value) != value:
            raise ValueError(f"{key} = {hf[key]!r} is not supported; choose a model in which it is {value!r}")


def _require_plain(hf: Settings, chosen: Settings) -> None:
    """Refuses a config.json that differs from Llama's in a way for which the family has `chosen` nothing."""
    require(hf, attention_bias=False, mlp_bias=False, attention_chunk_size=None)
    require(hf, attn_logit_softcapping=None, clip_qkv=None)
    plain: dict[str, Settings] = {
        "activation": {"hidden_act": "silu", "hidden_activation": "silu"},
        "head": {"final_logit_softcapping": None, "logits_scaling": 1, "logit_scale": 1},
        "embedding_scale": {"embedding_multiplier": 1},
        "residual_scale": {"residual_multiplier": 1},
        "window": {"use_sliding_window": False},
        "rotates": {"no_rope_layers": None},
    }
    windowed = "use_sliding_window" not in hf and not str(hf.get("model_type")).startswith("qwen")  # Qwen's is opt-in
    if windowed and (hf.get("sliding_window") or math.inf) < hf["max_position_embeddings"]:
        plain["window"]["sliding_window"] = None
    for choice, values in plain.items():
        try:
            require(hf, **values if chosen[choice] is None else {})
        except ValueError as error:
            raise ValueError(f"{error}, or a model.family that passes `{choice}` to decoder") from None
    known = {"full_attention", "linear_attention", *(["sliding_attention"] if chosen["window"] else [])}
    if others := set(hf.get("layer_types") or []) - known:
        remedy = (
            "a model.family that passes `window` to decoder" if min(others) == "sliding_attention" else "another model"
        )
        raise ValueError(f"layer_types has {min(others)!r}, which is not supported; choose {remedy}")
    if not chosen["norm"] and "rms_norm_eps" not in hf and (key := min(hf.keys() & _OTHER_NORMS, default=None)):
        raise ValueError(
            f"{key} stands for another norm than RMSNorm; choose a model.family that passes `norm` to decoder"
        )
    if not chosen["rotated"] and (factor := rope.settings(hf).get("partial_rotary_factor", 1)) != 1:
        raise ValueError(f"partial_rotary_factor = {factor} needs a model.family that passes `rotated` to decoder")


def _require_as_stated(hf: Settings, spec: ModelSpec) -> None:
    """Refuses a family whose choice contradicts a key of config.json that has only one meaning."""
    stated = hf.get("hidden_activation") or hf.get("hidden_act") or spec.activation
    if spec.activation not in (stated, {"gelu": "gelu_pytorch_tanh", "gelu_new": "gelu_pytorch_tanh"}.get(stated)):
        raise ValueError(f"its activation is {stated!r}, and the family passes {spec.activation!r}; pass that")
    factor, rotated = rope.settings(hf).get("partial_rotary_factor"), 2 * len(spec.rope_frequencies)
    found: dict[str, set[Any]] = {
        "sliding_window": set(spec.windows.values()),
        "final_logit_softcapping": {spec.head.softcap},
        "embedding_multiplier": {spec.embedding_scale},
        "residual_multiplier": {spec.residual_scale},
    }
    for key, values in found.items():
        if hf.get(key) and values - {hf[key]}:
            raise ValueError(f"{key} is {hf[key]!r}, and the family passes {(values - {hf[key]}).pop()!r}; pass that")
    if factor and not spec.transformer.get("multi_latent_attention") and rotated != int(factor * heads(hf)[2]):
        raise ValueError(
            f"partial_rotary_factor makes RoPE turn {int(factor * heads(hf)[2])} dimensions, not {rotated}"
        )


def heads(hf: Settings) -> tuple[int, int, int]:
    """Query heads, key-value heads, and the size of each."""
    count = hf["num_attention_heads"]
    return count, hf.get("num_key_value_heads") or count, hf.get("head_dim") or hf["hidden_size"] // count


@dataclass(frozen=True)
class Layer:
    """One decoder layer. Its methods give the entries of the model's table for each usual part."""

    hf: Settings
    number: int
    prefix: str  # of its tensors' names

    @property
    def hidden(self) -> int:
        return self.hf["hidden_size"]

    def weight(self, name: str, parts: dict[str, Shape], split: int | None = None, **others: Any) -> Weight:
        return Weight(name, {self.prefix + part: shape for part, shape in parts.items()}, self.number, split, **others)

    def module(self, name: str, parts: dict[str, Shape], split: int | None = None, **others: Any) -> Weight:
        """A `weight` of modules whose tensors are all called `.weight`."""
        return self.weight(f"{name}.weight", {f"{part}.weight": one for part, one in parts.items()}, split, **others)

    def attention(self, *, bias: bool = False, head_norms: bool = False) -> Iterator[Weight]:
        count, groups, size = heads(self.hf)
        rows = {"self_attn.q_proj": count * size, "self_attn.k_proj": groups * size, "self_attn.v_proj": groups * size}
        name = "self_attention.linear_qkv"
        yield self.module(name, {part: (one, self.hidden) for part, one in rows.items()}, 0, groups=groups)
        if bias:
            yield self.weight(f"{name}.bias", {f"{part}.bias": (one,) for part, one in rows.items()}, 0, groups=groups)
        yield self.module("self_attention.linear_proj", {"self_attn.o_proj": (self.hidden, count * size)}, 1)
        for kind in "qk" if head_norms else "":
            yield self.module(f"self_attention.{kind}_layernorm", {f"self_attn.{kind}_norm": (size,)})

    def mlp(self, width: int, name: str = "mlp", theirs: str = "mlp", expert: int | None = None) -> Iterator[Weight]:
        rows, columns = (0, 1) if expert is None else (None, None)  # tensor parallelism leaves an expert whole
        gate_and_up: dict[str, Shape] = {f"{theirs}.{part}_proj": (width, self.hidden) for part in ("gate", "up")}
        yield self.module(f"{name}.linear_fc1", gate_and_up, rows, expert=expert)
        yield self.module(f"{name}.linear_fc2", {f"{theirs}.down_proj": (self.hidden, width)}, columns, expert=expert)

    def ungated_mlp(
        self,
        width: int,
        up: str = "mlp.up_proj",
        down: str = "mlp.down_proj",
        name: str = "mlp",
        expert: int | None = None,
    ) -> Iterator[Weight]:
        rows, columns = (0, 1) if expert is None else (None, None)
        yield self.module(f"{name}.linear_fc1", {up: (width, self.hidden)}, rows, expert=expert)
        yield self.module(f"{name}.linear_fc2", {down: (self.hidden, width)}, columns, expert=expert)

    def router(self, experts: int) -> Weight:
        return self.module("mlp.router", {"mlp.gate": (experts, self.hidden)})

    def sigmoid_router(self, experts: int) -> Iterator[Weight]:
        """The router of a `sigmoid_mixture`, with the bias that sways its choice."""
        yield self.router(experts)
        yield self.weight("mlp.router.choice_bias", {"mlp.gate.e_score_correction_bias": (experts,)}, fp32=True)

    def experts(self, count: int, theirs: str = "mlp.experts") -> Iterator[Weight]:
        for expert in range(count):
            yield from self.mlp(self.hf["moe_intermediate_size"], EXPERT, f"{theirs}.{expert}", expert)


def mixture(hf: Settings, experts: int, sparse: Callable[[int], bool], *, normalised: bool) -> Settings:
    """Megatron's settings for a model whose `sparse` layers have experts."""
    return {
        "num_moe_experts": experts,
        "moe_layer_freq": [int(sparse(number)) for number in range(hf["num_hidden_layers"])],
        "moe_ffn_hidden_size": hf["moe_intermediate_size"],
        "moe_router_topk": hf["num_experts_per_tok"],
        "moe_router_pre_softmax": not normalised,  # whether the chosen experts' scores are made to add up to 1
        "moe_router_score_function": "softmax",
    }


def sigmoid_mixture(hf: Settings, sparse: Callable[[int], bool], shared: int) -> Settings:
    """The same for DeepSeek's kind of router, beside a shared expert of this width."""
    return mixture(hf, hf["n_routed_experts"], sparse, normalised=hf["norm_topk_prob"]) | {
        "moe_router_score_function": "sigmoid",
        "moe_router_num_groups": hf["n_group"],
        "moe_router_group_topk": hf["topk_group"],
        "moe_router_topk_scaling_factor": hf["routed_scaling_factor"],
        "moe_shared_expert_intermediate_size": shared or None,
    }


def _renamed(weight: Weight, names: dict[str, str]) -> Weight:
    def stored(name: str) -> str:
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        return name

    order = tuple((stored(name), first, count) for name, first, count in weight.order)
    return replace(weight, parts={stored(name): shape for name, shape in weight.parts.items()}, order=order)


def decoder(
    hf: Settings,
    attention: Callable[[Layer], Iterable[Weight]],
    mlp: Callable[[Layer], Iterable[Weight]] = lambda layer: layer.mlp(layer.hf["intermediate_size"]),
    transformer: Settings | None = None,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    window: Callable[[Layer], int | None] | None = None,
    head: Head | None = None,
    embedding_scale: float | None = None,
    residual_scale: float | None = None,
    rotated: int | None = None,
    rotates: Callable[[Layer], bool] | None = None,
    prefix: str = "model.",
    names: dict[str, str] | None = None,
    **others: Any,
) -> ModelSpec:
    """A decoder that is like Llama, but for what is given here. docs/models.md describes the arguments."""
    chosen: Settings = {"norm": norm, "activation": activation, "window": window, "head": head, "rotated": rotated}
    chosen |= {"rotates": rotates, "embedding_scale": embedding_scale, "residual_scale": residual_scale}
    _require_plain(hf, chosen)
    norm, activation = norm or Norm(), activation or "silu"
    if activation not in ACTIVATIONS:
        raise ValueError(f"the activation {activation!r} is not supported; choose from {', '.join(ACTIVATIONS)}")
    hidden, vocab, tied = hf["hidden_size"], hf["vocab_size"], hf.get("tie_word_embeddings", False)
    (count, groups, size), scaling = heads(hf), rope.settings(hf)

    def norm_weights(ours: str, theirs: str, place: Any) -> list[Weight]:
        kinds = ["weight", "bias"] if norm.kind == "layer" else ["weight"]
        return [Weight(f"{ours}.{kind}", {f"{theirs}.{kind}": (hidden,)}, place) for kind in kinds]

    norms = {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "post_attention_layernorm"}
    if norm.sandwich:
        norms |= {"pre_mlp_layernorm": "pre_feedforward_layernorm", "mlp.post_norm": "post_feedforward_layernorm"}
        norms |= {"self_attention.post_norm": "post_attention_layernorm"}
    layers = [Layer(hf, number, f"{prefix}layers.{number}.") for number in range(hf["num_hidden_layers"])]
    weights = [Weight(EMBEDDING, {f"{prefix}embed_tokens.weight": (vocab, hidden)}, "first", 0)]
    for layer in layers:
        first, second, *after = (norm_weights(one, layer.prefix + name, layer.number) for one, name in norms.items())
        mixing, feeding = list(attention(layer)), list(mlp(layer))  # a layer may lack either, and then its norm too
        weights += [*first * (norm.before and bool(mixing)), *mixing, *second * (norm.before and bool(feeding))]
        weights += [*itertools.chain(*after), *feeding]
    weights += norm_weights("decoder.final_layernorm", f"{prefix}norm", "last")
    if not tied:
        weights.append(Weight("output_layer.weight", {"lm_head.weight": (vocab, hidden)}, "last", 0))

    shape: Settings = {
        "num_layers": hf["num_hidden_layers"],
        "hidden_size": hidden,
        "ffn_hidden_size": hf.get("intermediate_size") or hf["moe_intermediate_size"],
        "num_attention_heads": count,
        "num_query_groups": groups,
        "kv_channels": size,
        "layernorm_epsilon": next((hf[key] for key in ("rms_norm_eps", *_OTHER_NORMS) if key in hf), 1e-6),
    }
    for key, name in ("add_qkv_bias", "linear_qkv.bias"), ("qk_layernorm", "q_layernorm.weight"):
        shape |= {key: True} if any(weight.name.endswith(name) for weight in weights) else {}
    if (amplitude := rope.amplitude(scaling)) != 1:
        if rotated:
            raise ValueError(f"YaRN that scales only part of a head (by {amplitude:.3f}) is not supported; remove it")
        shape["softmax_scale"] = amplitude**2 / size**0.5
    frequencies, positions = rope.frequencies(scaling, rotated or size), hf["max_position_embeddings"]
    sizes = {layer.number: window(layer) for layer in layers} if window else {}
    spec = ModelSpec(
        shape | (transformer or {}),
        vocab,
        positions,
        tied,
        frequencies,
        tuple(_renamed(weight, names) if names else weight for weight in weights),
        norm=norm,
        activation=activation,
        head=head or Head(),
        embedding_scale=embedding_scale or 1.0,
        residual_scale=residual_scale or 1.0,
        windows={number: one for number, one in sizes.items() if one},
        unrotated=frozenset(layer.number for layer in layers if rotates and not rotates(layer)),
        **others,
    )
    if (spec.windows or spec.unrotated) and spec.transformer.get("multi_latent_attention"):
        raise ValueError("latent attention with a window or without RoPE is not supported; choose another model")
    halved = not all(spec.has(at, "self_attention.") and spec.has(at, "mlp.") for at in range(len(layers)))
    if (norm.sandwich or spec.residual_scale != 1) and (spec.biased or halved):
        raise ValueError("a norm or scale on a block's output needs layers with both blocks, and no output bias")
    _require_as_stated(hf, spec)
    return spec
