"""Trains a small EAGLE-3 head for a Llama-like model on its own replies, in about a minute of one GPU."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB, WINDOW, ROWS, DEPTH = 8192, 1024, 8, 3  # its vocabulary; a batch's shape; the drafted tokens that it trains on


class Head(nn.Module):
    """Its parameters have the names that vLLM reads."""

    def __init__(self, policy: Any, words: Tensor) -> None:
        super().__init__()
        config, self.size = policy.config, policy.config.head_dim
        self.words, self.taps = words, _taps(policy)
        hidden, keys = config.hidden_size, config.num_key_value_heads * self.size
        norms = [LlamaRMSNorm(hidden, config.rms_norm_eps) for _ in range(7)]
        self.fc, self.fc_norm, self.norm = nn.Linear(3 * hidden, hidden, False), nn.ModuleList(norms[:3]), norms[3]
        widths = {"q_proj": hidden, "k_proj": keys, "v_proj": keys}
        attention = {name: nn.Linear(2 * hidden, width, False) for name, width in widths.items()}
        parts = {"self_attn": nn.ModuleDict(attention | {"o_proj": nn.Linear(hidden, hidden, False)})}
        names = "hidden_norm", "input_layernorm", "post_attention_layernorm"
        self.midlayer = nn.ModuleDict(parts | {"mlp": LlamaMLP(config)} | dict(zip(names, norms[4:], strict=True)))
        self.lm_head = nn.Linear(hidden, len(words), False)
        self.lm_head.weight.data = policy.lm_head.weight[words].float() * policy.model.norm.weight

    def forward(self, taps_BT3D: Tensor, embeddings: list[Tensor], angles: list[Any], seen_BTT: Tensor) -> list[Tensor]:
        """The logits of each drafted token. A later one sees the first pass's keys, and those of its own draft."""
        layer, keys, values, logits = self.midlayer, [], [], []
        hidden = self.fc(torch.cat([norm(taps_BT3D[:, :, at]) for at, norm in enumerate(self.fc_norm)], -1))
        for embedding, angle in zip(embeddings, angles, strict=True):
            both = torch.cat([layer.input_layernorm(embedding), layer.hidden_norm(hidden)], -1)
            q, k, v = (
                layer.self_attn[f"{name}_proj"](both).unflatten(-1, (-1, self.size)).transpose(1, 2) for name in "qkv"
            )
            q, k = apply_rotary_pos_emb(q, k, *angle)
            keys.append(k.repeat_interleave(q.shape[1] // k.shape[1], 1))
            values.append(v.repeat_interleave(q.shape[1] // k.shape[1], 1))
            mixed = scaled_dot_product_attention(q, torch.cat(keys, 2), torch.cat(values, 2), seen_BTT[:, None])
            hidden = hidden + layer.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
            hidden = self.norm(hidden + layer.mlp(layer.post_attention_layernorm(hidden)))
            logits.append(self.lm_head(hidden))
            own_BTT = torch.eye(hidden.shape[1], dtype=torch.bool, device=DEVICE).expand(len(hidden), -1, -1)
            seen_BTT = torch.cat([seen_BTT, own_BTT], 2)
        return logits


def _taps(policy: Any) -> list[int]:
    layers = policy.config.num_hidden_layers
    return [layers // 4, 5 * layers // 8, layers]


@torch.no_grad()
def sample(policy: Any, prompts: list[list[int]], longest: int) -> list[list[int]]:
    """Each prompt with a reply. All go token by token from their first, and those that have ended are dropped.

    A replica would do the same, but the head is to be trained while the replicas start.
    """
    config, model, rows_B = policy.config, policy.model, torch.arange(len(prompts), device=DEVICE)
    ids_BT = torch.tensor([prompt + [-1] * (longest - len(prompt)) for prompt in prompts], device=DEVICE)
    shape = 2, len(prompts), config.num_key_value_heads, 0, config.head_dim
    caches, going_B = [policy.lm_head.weight.new_empty(shape) for _ in model.layers], rows_B >= 0
    for at in range(longest - 1):
        if not at % 32:
            for number, cache in enumerate(caches):
                caches[number] = pad(cache[:, going_B], (0, 0, 0, 32))
            torch.cuda.empty_cache()  # no later cache fits into these blocks, and the replicas need the memory
            if not len(rows_B := rows_B[going_B]):
                break
            going_B = going_B[going_B]
        hidden = model.embed_tokens(ids_BT[rows_B, at : at + 1].clamp(min=0))
        angle = model.rotary_emb(hidden, torch.full((1, 1), at, device=DEVICE))
        for layer, cache in zip(model.layers, caches, strict=True):
            own, normed = layer.self_attn, layer.input_layernorm(hidden)
            q, k, v = (one(normed).view(len(hidden), -1, 1, shape[-1]) for one in (own.q_proj, own.k_proj, own.v_proj))
            q, cache[0, :, :, at : at + 1] = apply_rotary_pos_emb(q, k, *angle)
            cache[1, :, :, at : at + 1] = v
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # cuDNN would plan anew for each length
                mixed = scaled_dot_product_attention(q.view(*k.shape[:2], -1, shape[-1]), *cache[:, :, :, : at + 1])
            hidden = hidden + own.o_proj(mixed.reshape_as(hidden))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        chances_BW = policy.lm_head(model.norm(hidden[:, 0])).softmax(-1, dtype=torch.float32)
        drawn_B, given_B = (chances_BW / torch.empty_like(chances_BW).exponential_()).argmax(-1), ids_BT[rows_B, at + 1]
        ids_BT[rows_B, at + 1] = torch.where(going_B & (given_B < 0), drawn_B, given_B)
        going_B &= (given_B >= 0) | (drawn_B != config.eos_token_id)
    return [row[: row.index(-1)] if row[-1] < 0 else row for row in ids_BT.tolist()]


@torch.no_grad()
def hidden_states(policy: Any, sequences: list[list[int]]) -> Tensor:
    """For all tokens in a row, what comes out of the tapped layers."""
    found = policy.lm_head.weight.new_empty(sum(map(len, sequences)), 3, policy.config.hidden_size)
    at, outputs = 0, []
    for tap in _taps(policy):
        policy.model.layers[tap - 1].register_forward_hook(lambda _layer, _given, output: outputs.append(output))
    for batch in itertools.batched(sequences, 64):
        ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True).to(DEVICE)
        policy.model(ids, use_cache=False)
        real = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, batch)))[:, None]
        found[at : (at := at + int(real.sum()))] = torch.stack(outputs, 2)[real.to(DEVICE)]
        outputs.clear()
    return found


def train(policy: Any, sequences: list[list[int]], seconds: float) -> tuple[Head, dict[str, Any]]:
    """The head, and figures. It learns the policy's whole distribution, and not only the sampled token."""
    lengths = torch.tensor(list(map(len, sequences)), device=DEVICE)
    states, ids = hidden_states(policy, sequences), torch.tensor(list(itertools.chain(*sequences)), device=DEVICE)
    owners, starts = torch.repeat_interleave(lengths), lengths.cumsum(0) - lengths
    words = ids.bincount(minlength=policy.config.vocab_size).topk(VOCAB).indices.sort().values
    head, theirs = Head(policy, words).to(DEVICE), policy.lm_head.weight[words]
    matrices = [one for one in head.parameters() if one.ndim == 2 and one is not head.lm_head.weight]
    optimizers = [
        torch.optim.Muon(matrices, lr=2e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(list(set(head.parameters()) - set(matrices)), lr=1e-3, weight_decay=0),
    ]
    places, began, steps = torch.arange(WINDOW + DEPTH, device=DEVICE), time.monotonic(), 0
    angles = [policy.model.rotary_emb(states, places[None, at : at + WINDOW]) for at in range(DEPTH)]
    while (left := 1 - (time.monotonic() - began) / seconds) > 0:
        at_BT = (starts[torch.randint(len(starts), (ROWS, 1), device=DEVICE)] + places) % len(ids)
        first, *ahead = (at_BT[:, at : at + WINDOW] for at in range(1 + DEPTH))
        seen_BTT = (owners[first][:, :, None] == owners[first][:, None]).tril()
        with torch.autocast(DEVICE, torch.bfloat16):
            drafted = head(states[first], [policy.model.embed_tokens(ids[at]) for at in ahead], angles, seen_BTT)
        wanted = (policy.model.norm(states[at_BT, 2]) @ theirs.T).softmax(-1, dtype=torch.float32)
        loss, overlaps = 0, []
        for depth, (logits, at) in enumerate(zip(drafted, ahead, strict=True), 1):
            logprobs, target = logits.log_softmax(-1, dtype=torch.float32), wanted[:, depth : depth + WINDOW]
            counted, overlap = owners[at] == owners[first], torch.minimum(logprobs.exp(), target).sum(-1)
            loss += 0.8**depth * ((-(target * logprobs).sum(-1) - 3 * overlap) * counted).mean()
            overlaps.append(overlap.detach().mean())
        loss.backward()
        steps += 1
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * min(steps / 30, left)
            optimizer.step()
            optimizer.zero_grad()
    return head, {"tokens": len(ids), "steps": steps, "overlaps": torch.stack(overlaps).tolist()}


def save(head: Head, model: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    tensors = {name: one.bfloat16().cpu() for name, one in head.state_dict().items()}
    save_file(tensors | {"d2t": head.words.cpu() - torch.arange(VOCAB)}, folder / "draft")
    (folder / "draft").replace(folder / "model.safetensors")
    settings = json.loads((model / "config.json").read_text())
    settings |= {"num_hidden_layers": 1, "tie_word_embeddings": False, "draft_vocab_size": VOCAB}
    settings |= {"eagle_aux_hidden_state_layer_ids": head.taps, "fc_norm": True, "norm_output": True}
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
