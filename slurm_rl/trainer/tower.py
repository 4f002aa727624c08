"""The vision tower of transformers, within Megatron's model: its features replace the embeddings of an image's tokens.

Each rank runs it on the images that reach into its own R rows, one image at a time. If it is trained, it runs again in
the backward pass, so that the activations of only one image are ever held. It has O outputs for each token.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as attend

from slurm_rl.config.schema import TOWER
from slurm_rl.data.pixels import tower_inputs
from slurm_rl.errors import InputError, RunError
from slurm_rl.models.spec import ModelSpec
from slurm_rl.models.vision import Vision
from slurm_rl.trainer.packing import Packing, to_device
from slurm_rl.trainer.ranks import Ranks


def attach_tower(models: list[Any], folder: Path, spec: ModelSpec, vision: Vision, ranks: Ranks) -> None:
    """Makes this rank's pieces of the pipeline see images."""
    if ranks.stage == 0:
        models[0].tower = Tower(models[0], folder, spec, vision, ranks)
    for layer in (layer for model in models for layer in model.decoder.layers if vision.bidirectional):
        attention = layer.self_attention.core_attention
        attention._attend = partial(_within_images, attention, attention._attend)


def _within_images(
    attention: Any, causal: Any, packing: Packing, q_UHD: Tensor, k_PHD: Tensor, v_PHD: Tensor
) -> Tensor:
    """Causal attention, except that an image's tokens also see its later ones."""
    out_UHD, pieces, done = causal(packing, q_UHD, k_PHD, v_PHD), [], 0
    for row, begin, first, last in packing.image_spans:
        count, window = last + 1 - first, attention.window or last + 1
        begin = max(begin, first + 1 - window)
        q, k, v = (
            one.transpose(0, 1)[None]
            for one in (q_UHD[row : row + count], k_PHD[begin : last + 1], v_PHD[begin : last + 1])
        )
        seen = q.new_ones(count, last + 1 - begin, dtype=torch.bool).triu(first - begin + 1 - window)
        pieces += [out_UHD[done:row], attend(q, k, v, seen, scale=attention.scale, enable_gqa=True)[0].transpose(0, 1)]
        done = row + count
    return torch.cat([*pieces, out_UHD[done:]]) if pieces else out_UHD


class Tower(torch.nn.Module):
    """Joins the first piece of the pipeline, with its parameters under the names that the spec gives them."""

    def __init__(self, model: Any, folder: Path, spec: ModelSpec, vision: Vision, ranks: Ranks) -> None:
        super().__init__()
        self._ranks, self._dtype = ranks, model.config.params_dtype
        theirs = _without_language_model(folder, self._dtype, ranks.device)
        self._image_features = theirs.get_image_features
        self._batched = theirs.config.model_type == "idefics3"  # it has a first axis for several prompts
        parameters = {_plain(name): one for name, one in theirs.named_parameters()}
        names = {_plain(*one.parts): one for one in spec.weights if one.name.startswith(TOWER)}
        for name in sorted(parameters.keys() | names.keys()):
            if name not in parameters or name not in names or parameters[name].shape != names[name].shape:
                raise InputError(f"{folder}: the tower's tensor {name} does not fit config.json; download it again")
            parameters[name].sequence_parallel = True  # which has Megatron add the ranks' gradients up
            self.register_parameter(names[name].name.removeprefix(TOWER), parameters[name])
        model.decoder.register_forward_pre_hook(self._replace, with_kwargs=True)
        for number, layer in enumerate(model.decoder.layers[: vision.deepstack]):
            layer.register_forward_hook(partial(_add, number), with_kwargs=True)

    def features(self, pixels: bytes) -> Tensor:
        """An image's outputs, as tokens x O x hidden size."""
        inputs = tower_inputs(pixels, self._ranks.device, self._dtype)
        if self._batched:
            inputs["pixel_values"] = inputs["pixel_values"][None]
        found = self._image_features(**inputs, return_dict=True)
        outputs = found.pooler_output, *(found.get("deepstack_features") or [])
        return torch.stack([(one if torch.is_tensor(one) else torch.cat(one)).flatten(0, -2) for one in outputs], dim=1)

    def _replace(self, _decoder: Any, arguments: Any, named: dict[str, Any]) -> Any:
        packing: Packing = named["packed_seq_params"]
        pack, ranks = packing.pack, self._ranks
        source_R = packing.source_R.reshape(ranks.parallel.tp, -1)[ranks.tp]
        if (
            pack.image_T is None
            or pack.image_row_T is None
            or not (keys := np.unique(image_R := pack.image_T[source_R])).any()
        ):
            return None
        places = [(key, np.flatnonzero(image_R == key)) for key in keys[keys != 0].tolist()]
        index = partial(to_device, dtype=torch.int64, device=ranks.device)
        wanted = [(pack.pixels[key], index(pack.image_row_T[source_R[rows]])) for key, rows in places]
        rows_N = index(np.concatenate([rows for _, rows in places]))
        with torch.no_grad():
            whole = [self.features(pixels) for pixels, _ in wanted]
        for (key, _), features in zip(places, whole, strict=True):
            if len(features) != (count := pack.image_row_T[pack.image_T == key].max() + 1):
                raise RunError(f"an image has {count} tokens and {len(features)} features; use a tested transformers")
        features_NO1D = torch.cat([one[own] for one, (_, own) in zip(whole, wanted, strict=True)])[:, :, None]
        trained = torch.is_grad_enabled() and next(self.parameters()).requires_grad
        first_N1D, *later = (one.clone().requires_grad_(trained) for one in features_NO1D.unbind(1))
        packing.deepstack = [(rows_N, one) for one in later]
        hidden_R1D = named["hidden_states"].index_copy(0, rows_N, first_N1D.detach())

        def backward(grad_R1D: Tensor) -> None:
            grads_NOD = torch.cat([grad_R1D[rows_N], *(cast(Tensor, one.grad) for one in later)], dim=1)
            for (pixels, own), grad in zip(wanted, grads_NOD.split([len(own) for _, own in wanted]), strict=True):
                with torch.enable_grad():
                    self.features(pixels)[own].backward(grad)

        if trained:  # all layers have had their backward pass when this tensor gets its gradient
            hidden_R1D.register_hook(backward)
        return arguments, named | {"hidden_states": hidden_R1D}


def _add(number: int, _layer: Any, _arguments: Any, named: dict[str, Any], outputs: tuple[Tensor, Any]) -> Any:
    """Adds a further output of the tower to a layer's own."""
    deepstack = named["packed_seq_params"].deepstack
    return (outputs[0].index_add(0, *deepstack[number]), *outputs[1:]) if deepstack else None


def _without_language_model(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.from_pretrained(folder)
    config.text_config.update({"num_hidden_layers": 0, "layer_types": [], "vocab_size": 1, "pad_token_id": None})
    with torch.device(device):
        model = AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa")
    model.language_model = model.text_model = None
    return model.eval()


def _plain(name: str) -> str:
    """A tensor's name without the parts by which its file and the releases of transformers differ."""
    return re.sub(r"^model\.|(?<=vision_tower\.)vision_model\.", "", name)
