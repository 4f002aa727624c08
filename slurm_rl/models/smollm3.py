"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from slurm_rl.models.blocks import Layer, Settings, decoder
from slurm_rl.models.spec import ModelSpec

MODEL_TYPES = ["smollm3"]


def describe(hf: Settings) -> ModelSpec:
    def rotates(layer: Layer) -> bool:
        flags = hf.get("no_rope_layers")  # despite its name, 1 stands for RoPE
        return bool(flags[layer.number] if flags else (layer.number + 1) % hf.get("no_rope_layer_interval", 4))

    return decoder({"tie_word_embeddings": True, "rope_theta": 2e6} | hf, Layer.attention, rotates=rotates)
