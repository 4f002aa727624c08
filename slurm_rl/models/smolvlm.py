"""SmolVLM and Idefics3: a Llama that sees an image as square tiles, followed by the whole at a tile's size."""

import math

from slurm_rl.models.blocks import Layer, Settings, decoder, require
from slurm_rl.models.spec import ModelSpec
from slurm_rl.models.vision import TEXT_ONLY, Vision

MODEL_TYPES = ["idefics3"]
_TOWER = r"^model\.(vision_model|connector)\."
_AROUND = "<fake_token_around_image>"
_DEFAULTS = {"num_attention_heads": 32, "max_position_embeddings": 2048}  # of Llama's, those that files leave out


def describe(whole: Settings) -> ModelSpec:
    hf = _DEFAULTS | whole["text_config"]
    require(hf | {"tie_word_embeddings": whole.get("tie_word_embeddings", False)}, tie_word_embeddings=False)
    require(hf, model_type="llama", tie_word_embeddings=False)  # vLLM and transformers read different ones of the two
    return decoder(hf, Layer.attention, prefix="model.text_model.", spare=_TOWER, vllm=TEXT_ONLY)


def vision(whole: Settings, processor: Settings, max_tokens: int | None) -> Vision:
    side, longest = processor["max_image_size"]["longest_edge"], processor["size"]["longest_edge"]
    each = (side // whole["vision_config"]["patch_size"]) ** 2 // whole.get("scale_factor", 2) ** 2
    if max_tokens:
        if max_tokens < each:
            raise ValueError(f"data.max_image_tokens must be at least {each}, which is one tile")
        longest = min(longest, side * max(math.isqrt(max_tokens // each - 1), 1))

    def expand(width: int, height: int) -> str:
        columns, rows = _tiles(width, height, longest, side) if processor.get("do_image_splitting", True) else (1, 1)
        everything = f"{_AROUND}<global-img>{'<image>' * each}{_AROUND}"
        lines = (
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{'<image>' * each}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return f"{''.join(lines)}\n{everything}" if rows * columns > 1 else everything

    return Vision(_TOWER, "<image>", "<image>", expand, {"size": {"longest_edge": longest}} if max_tokens else {})


def _tiles(width: int, height: int, longest: int, side: int) -> tuple[int, int]:
    """The columns and rows of tiles. The processor scales the long edge to `longest`, and then both to whole tiles."""

    def short_edge(long: int, aspect: float) -> int:
        return int(long / aspect) if width >= height else int(long * aspect)

    short = max((scaled := short_edge(longest, width / height)) + scaled % 2, 1)
    along = math.ceil(longest / side)
    across = math.ceil(short_edge(along * side, longest / short if width >= height else short / longest) / side)
    return (along, across) if width >= height else (across, along)
