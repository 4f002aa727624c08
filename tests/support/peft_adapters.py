"""Adapters that real PEFT makes and saves, for the tiny models."""

import peft
import torch

import families

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def base(family, folder):
    return families.kind(family).from_pretrained(folder, experts_implementation="eager")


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
