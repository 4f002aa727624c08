"""Trains a small EAGLE-3 head for a Llama-like model on its own GSM8K replies, for speculation.py. Prints JSON.

python benchmarks/train_draft.py MODEL gsm8k/train.jsonl OUT [--replies 7000] [--seconds 40]

It needs one GPU. The problems that speculation.py asks are left out.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from generation import replica_of
from safetensors.torch import save_file
from speculation import HELD_OUT, on_gsm8k, play, problems
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB, WINDOW, ROWS, DEPTH = 8192, 1024, 8, 3  # its vocabulary; a batch's shape; the drafted tokens that it trains on


class Head(nn.Module):
    """Its parameters have the names that vLLM reads."""

    def __init__(self, policy: Any, words: Tensor) -> None:
        super().__init__()
        config, self.size = policy.config, policy.config.head_dim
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


@torch.no_grad()
def hidden_states(policy: Any, taps: list[int], sequences: list[list[int]]) -> Tensor:
    """For all tokens in a row, what comes out of the tapped layers."""
    found = policy.lm_head.weight.new_empty(sum(map(len, sequences)), 3, policy.config.hidden_size)
    at, outputs = 0, []
    for tap in taps:
        policy.model.layers[tap - 1].register_forward_hook(lambda _layer, _given, output: outputs.append(output))
    for batch in itertools.batched(sequences, 64):
        ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True).to(DEVICE)
        policy.model(ids, use_cache=False)
        real = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, batch)))[:, None]
        found[at : (at := at + int(real.sum()))] = torch.stack(outputs, 2)[real.to(DEVICE)]
        outputs.clear()
    return found


def train(policy: Any, sequences: list[list[int]], seconds: float) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The head's tensors, and figures. It learns the policy's whole distribution, and not only the sampled token."""
    layers = policy.config.num_hidden_layers
    taps, lengths = [layers // 4, 5 * layers // 8, layers], torch.tensor(list(map(len, sequences)), device=DEVICE)
    states, ids = hidden_states(policy, taps, sequences), torch.tensor(list(itertools.chain(*sequences)), device=DEVICE)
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
    tensors = {name: one.bfloat16().cpu() for name, one in head.state_dict().items()}
    figures = {"taps": taps, "tokens": len(ids), "steps": steps, "overlaps": torch.stack(overlaps).tolist()}
    return tensors | {"d2t": words.cpu() - torch.arange(VOCAB)}, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "gsm8k", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--replies", type=int, default=7000)
    parser.add_argument("--seconds", type=float, default=40, help="of training")
    given = parser.parse_args()
    prompts = list(itertools.islice(itertools.cycle(problems(given.model, given.gsm8k)[HELD_OUT:]), given.replies))
    quick = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [32, 512]}
    overrides = [*on_gsm8k(given.model, 7), f"generator.vllm.compilation_config={json.dumps(quick)}"]
    with tempfile.TemporaryDirectory() as folder, replica_of(Path(folder), overrides) as address:
        replies = (played := play(address, prompts, given.model, 0)).replies
        print(json.dumps({"generate_s": round(played.seconds, 1)}), flush=True)
    sequences = sorted((prompt + list(reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)), key=len)
    policy = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16).to(DEVICE).requires_grad_(False)
    tensors, figures = train(policy, sequences, given.seconds)
    given.out.mkdir(parents=True)
    save_file(tensors, given.out / "model.safetensors")
    settings = json.loads((given.model / "config.json").read_text())
    settings |= {"num_hidden_layers": 1, "tie_word_embeddings": False, "draft_vocab_size": VOCAB}
    settings |= {"eagle_aux_hidden_state_layer_ids": figures["taps"], "fc_norm": True, "norm_output": True}
    (given.out / "config.json").write_text(json.dumps(settings, indent=2))
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
