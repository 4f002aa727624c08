"""A layer of Gemma 4.

What later layers need of earlier ones travels as further columns of the hidden state, so that pipeline stages and
recomputation pass it on, and its gradient back, as they do the state itself. The columns are the state, the keys and
values that are shared, and the inputs of the layers to come.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.nn.functional import embedding, rms_norm

from slurm_rl.models.spec import ModelSpec
from slurm_rl.trainer.layers import Norm, WholeLinear, parameter
from slurm_rl.trainer.packing import Packing
from slurm_rl.trainer.router import Router


class ScaledRouter(Router):
    """A router that norms its input, and has a factor for each expert."""

    def __init__(self, config: Any, **others: Any) -> None:
        super().__init__(config, **others)
        self.scale = parameter(config, config.hidden_size, sequence_parallel=True)
        self.per_expert_scale = parameter(config, config.num_moe_experts, sequence_parallel=True)

    def forward(self, hidden: Tensor, *arguments: Any, **named: Any) -> tuple[Tensor, Tensor]:
        normed = rms_norm(hidden, self.scale.shape, self.scale, self.config.layernorm_epsilon)
        return super().forward(normed * len(self.scale) ** -0.5, *arguments, **named)

    def _scaled(self, weights_TK: Tensor, chosen_TK: Tensor) -> Tensor:
        return weights_TK * embedding(chosen_TK, self.per_expert_scale[:, None]).squeeze(2)


class GemmaLayer(TransformerLayer):
    def __init__(self, config: Any, spec: ModelSpec, **others: Any) -> None:
        super().__init__(config, **others)
        number, hidden, eps = self.layer_number - 1, config.hidden_size, config.layernorm_epsilon
        table, self._number, self._keys_from = spec.layers[number], number, spec.keys_from
        self.layer_scalar = parameter(config, 1)
        for name in ("dense_post_norm", "experts_norm", "experts_post_norm") if self.is_moe_layer else ():
            self.add_module(name, Norm(config, hidden, eps))

        self._shared = {}  # by the earlier layers whose keys and values arrive here: their heads on this rank, and size
        for source in sorted({source for user, source in spec.keys_from.items() if source < number <= user}):
            groups, size = (spec.settings_of(source)[key] for key in ("num_query_groups", "kv_channels"))
            self._shared[source] = max(groups // config.tensor_model_parallel_size, 1), size

        gate = table.get("per_layer_gate.weight")
        self._input_size = size = gate.shape[0] if gate else 0
        if size:
            self.per_layer_gate, self.per_layer_norm = WholeLinear(config, size), Norm(config, hidden, eps)
            self.per_layer_projection = WholeLinear(config, hidden, size)
        if size and number == 0:
            vocabulary, width = table["per_layer_embedding.weight"].shape
            self.per_layer_embedding = VocabParallelEmbedding(
                vocabulary, width, init_method=config.init_method, reduce_scatter_embeddings=True, config=config
            )
            self.per_layer_source, self.per_layer_source_norm = WholeLinear(config, width), Norm(config, size, eps)

    def forward(self, hidden_states: Tensor, *, packed_seq_params: Packing, **_: Any) -> tuple[Tensor, None]:
        packing, attention, ranks = packed_seq_params, self.self_attention, self.config.tensor_model_parallel_size
        # A rank has its heads' keys for all rows, which is as much as `ranks` times that width for its own rows.
        widths = [self.config.hidden_size, *(2 * ranks * heads * size for heads, size in self._shared.values())]
        hidden, carried, inputs = hidden_states, list[Tensor](), hidden_states
        if hidden_states.shape[2] > widths[0]:
            hidden, *carried, inputs = hidden_states.split([*widths, hidden_states.shape[2] - sum(widths)], dim=2)
            hidden = hidden.contiguous()  # a view would keep all columns until the backward pass
        elif self._input_size:
            inputs = self._inputs_of_all_layers(hidden, packing)
        shared = dict(zip(self._shared, carried, strict=True))

        q, *kv = attention.project(self.input_layernorm(hidden))
        if (source := self._keys_from.get(self._number)) is not None:
            kv = shared[source].reshape(len(q), 2, *self._shared[source]).unbind(1)
        elif self._number in self._keys_from.values():
            shared[self._number] = torch.stack(kv, dim=1).view(len(hidden), 1, -1)
        hidden = hidden + attention.post_norm(attention.attend(packing, q, *kv))
        normed = self.pre_mlp_layernorm(hidden)
        hidden = hidden + (self._with_experts(hidden, normed, packing) if self.is_moe_layer else self.mlp(normed)[0])

        needed = {source for user, source in self._keys_from.items() if user > self._number}
        onward = [columns for source, columns in shared.items() if source in needed]
        if self._input_size:
            own, later = inputs.split([self._input_size, inputs.shape[2] - self._input_size], dim=2)
            gated = self.config.activation_func(self.per_layer_gate(hidden)[0]) * own.contiguous()
            hidden, onward = hidden + self.per_layer_norm(self.per_layer_projection(gated)[0]), [*onward, later]
        hidden = hidden * self.layer_scalar
        return torch.cat([hidden, *onward], dim=2) if onward else hidden, None

    def _inputs_of_all_layers(self, embedded: Tensor, packing: Packing) -> Tensor:
        projected = self.per_layer_source(embedded)[0] * self.config.hidden_size**-0.5
        normed = self.per_layer_source_norm(projected.unflatten(2, (-1, self._input_size))).flatten(2)
        return (normed + self.per_layer_embedding(packing.tokens_R[None]) * self._input_size**0.5) * 0.5**0.5

    def _with_experts(self, hidden: Tensor, normed: Tensor, packing: Packing) -> Tensor:
        """The steps of Megatron's layer of experts, in which the MLP, the router and the experts have one input."""
        mlp = self.mlp
        rows = mlp.preprocess(self.experts_norm(hidden), *mlp.route(hidden, packed_seq_params=packing))
        sparse = mlp.postprocess(mlp.combine(mlp.routed_experts_compute(*mlp.dispatch(*rows))[0]), None)
        return mlp.post_norm(self.dense_post_norm(mlp.shared_experts(normed)) + self.experts_post_norm(sparse))
