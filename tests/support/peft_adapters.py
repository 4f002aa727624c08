"""Adapters that real PEFT makes and saves, for the tiny models."""

import peft
import torch
import transformers

import families
import pictures

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def base(family, folder):
    kind = transformers.AutoModelForImageTextToText if family in pictures.FAMILIES else families.kind(family)
    known = {"model_type": "deepseek_v3"} if family == "kimi_k2" else {}  # or its experts would not be loaded
    return kind.from_pretrained(folder, experts_implementation="eager", **known)


def save(model, folder, seed=0, **settings):
    """B is random too, so that the adapter changes the model."""
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name and "visual" not in name:
            parameter.data.normal_(0, 0.03)
    adapted.save_pretrained(folder)
    return folder


def load(model, folder, **options):
    """Fails if PEFT finds a tensor too many or too few, of which it would only warn."""
    adapted = peft.PeftModel(model, peft.PeftConfig.from_pretrained(folder))
    complaints = adapted.load_adapter(folder, "default", **options)
    assert not (complaints.missing_keys or complaints.unexpected_keys), complaints
    return adapted
