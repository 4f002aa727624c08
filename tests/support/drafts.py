"""Tiny policies whose next token follows mostly from the last, and drafts that pass that token's embedding to the head.

So a draft is often right if it has its own weights and the policy's current embedding and head, and otherwise hardly
ever. The rest of the policy matters enough that some drafted tokens are rejected, and that a wrong cache shows.
"""

import json
import re

import torch
from safetensors.torch import save_file

import families
import tiny

HIDDEN = families.COMMON["hidden_size"]


def policy(family, seed=0):
    model = families.model(family, seed).requires_grad_(False)
    model.get_input_embeddings().weight *= 60
    model.get_output_embeddings().weight *= 4 if torch.cuda.is_available() else 12  # on a CPU the draft is greedy
    model.get_output_embeddings().weight[tiny.EOS] = 0  # so that most replies run to their limit
    return model


def save_policy(folder, family):
    """With a multi-token head as its publisher stores it, if the family has one."""
    policy(family).save_pretrained(families.save(folder, family), save_original_format=family != "qwen3_5_moe")
    stored = families.tensors(folder)
    settings = json.loads((folder / "config.json").read_text())
    passing = torch.eye(HIDDEN, 2 * HIDDEN)  # the embedding comes first
    if "3_5" in family:
        settings["text_config"]["mtp_num_hidden_layers"], layer = 1, "mtp.layers.0."
        norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
        stored |= {f"mtp.{name}.weight": torch.zeros(HIDDEN) for name in norms} | {"mtp.fc.weight": 10 * passing}
    elif family in ("deepseek_v3", "glm4_moe"):
        settings["num_nextn_predict_layers"], layer = 1, "model.layers.4."
        stored |= {f"{layer}{name}.weight": torch.ones(HIDDEN) for name in ("enorm", "hnorm", "shared_head.norm")}
        stored |= {f"{layer}eh_proj.weight": 10 * passing}
        stored |= {f"{layer}{name}.weight": torch.zeros(100, HIDDEN) for name in ("embed_tokens", "shared_head.head")}
    else:
        return folder
    last = r"^model\.(language_model\.)?layers\.3\."
    stored |= {re.sub(last, layer, name): one.clone() for name, one in stored.items() if re.match(last, name)}
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def save_eagle3(folder, **changes):
    """Each token attends to itself. There are four heads of 64, and two of keys and values."""
    torch.manual_seed(0)
    embedding, width = torch.eye(HIDDEN, 2 * HIDDEN), 256
    layer = {"self_attn.k_proj": embedding, "self_attn.v_proj": embedding.clone()}
    layer["self_attn.q_proj"] = 3 * embedding.view(2, 64, -1).repeat_interleave(2, 0).flatten(0, 1)
    layer["self_attn.o_proj"] = 10 * torch.eye(4 * 64).view(4, 64, -1)[::2].flatten(0, 1)
    layer |= {f"mlp.{name}_proj": torch.randn(width, HIDDEN) / 20 for name in ("gate", "up")}
    layer |= {"mlp.down_proj": torch.randn(HIDDEN, width) / 20}
    layer |= {name: torch.ones(HIDDEN) for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")}
    stored = {f"midlayer.{name}.weight": one.contiguous() for name, one in layer.items()}
    stored |= {"norm.weight": torch.ones(HIDDEN), "fc.weight": torch.randn(HIDDEN, 3 * HIDDEN) / 200}
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    settings = families.COMMON | {"num_hidden_layers": 1, "head_dim": 64, "model_type": "llama"}
    if torch.cuda.is_available():  # published heads too have fewer than their models. A CPU stops drafting there.
        settings["max_position_embeddings"] = 16
    settings |= {"architectures": ["LlamaForCausalLM"], "eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    (folder / "config.json").write_text(json.dumps(settings | {"norm_output": True} | changes))
    return folder
