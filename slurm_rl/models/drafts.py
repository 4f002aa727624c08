"""The tensors of a draft for speculative decoding: a model's own multi-token head, or an EAGLE-3 head."""

import re
from pathlib import Path

from slurm_rl.errors import InputError
from slurm_rl.models.folder import locate, read_json
from slurm_rl.models.spec import ModelSpec, Shape


def own_head(spec: ModelSpec) -> dict[str, Shape]:
    """The tensors of the model's multi-token head, if it has one. Its layer is like the last that has attention."""
    if not (head := spec.multi_token_head):
        return {}
    layer = (part for weight in spec.weights if weight.place == spec.attending[-1] for part in weight.parts.items())
    return head.tensors | {re.sub(r"^.*?layers\.\d+\.", head.layer, name): shape for name, shape in layer}


def eagle3(folder: Path, spec: ModelSpec) -> dict[str, Shape]:
    """The tensors that the EAGLE-3 head in a folder must have to draft for this model, as its files name them."""
    whole, stored = read_json(folder / "config.json"), locate(folder)
    hf = whole.get("transformer_layer_config", whole)  # as the `speculators` library saves it
    layer = "midlayer." if "midlayer.hidden_norm.weight" in stored else "layers.0."
    if f"{layer}hidden_norm.weight" not in stored:
        raise InputError(f"generator.draft.name: {folder} is not an EAGLE-3 head; name one that was made for the model")
    try:
        hidden, width, heads, vocab = (
            hf[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
        )
    except KeyError as missing:
        raise InputError(f"generator.draft.name: {folder}/config.json lacks {missing}; restore the file") from None
    if vocab != spec.vocab_size:
        raise InputError(
            f"generator.draft.name: {folder} is for a vocabulary of {vocab:,}, and the model has {spec.vocab_size:,}; "
            "name a head that was made for the model"
        )
    size, drafted = hf.get("head_dim") or hidden // heads, whole.get("draft_vocab_size") or vocab
    queries, keys = heads * size, hf.get("num_key_value_heads", heads) * size
    key = "eagle_aux_hidden_state_layer_ids"
    taps = whole.get(key) or (whole.get("eagle_config") or {}).get(key) or [0] * 3
    if max(taps) > len(spec.layers):
        raise InputError(
            f"generator.draft.name: {folder} reads layer {max(taps)}, and the model has {len(spec.layers)}; "
            "name a head that was made for the model"
        )
    shapes: dict[str, Shape] = {f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
    shapes |= {"hidden_norm": (hidden,), "self_attn.q_proj": (queries, 2 * hidden)}
    shapes |= {f"self_attn.{name}_proj": (keys, 2 * hidden) for name in "kv"} | {"self_attn.o_proj": (hidden, queries)}
    shapes |= {f"mlp.{name}_proj": (width, hidden) for name in ("gate", "up")} | {"mlp.down_proj": (hidden, width)}
    tensors = {f"{layer}{name}.weight": shape for name, shape in shapes.items()}
    tensors |= {"norm.weight": (hidden,), "fc.weight": (hidden, len(taps) * spec.transformer["hidden_size"])}
    return tensors | ({"lm_head.weight": (drafted, hidden), "d2t": (drafted,)} if drafted < vocab else {})
