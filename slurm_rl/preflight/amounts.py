"""What a plan can learn from data on this disk: the number of steps, and the lengths of demonstrations and pairs."""

import tempfile
from pathlib import Path
from statistics import fmean

from slurm_rl.config import Config
from slurm_rl.config.load import with_steps
from slurm_rl.data.fetch import fetch_files, is_hub_name
from slurm_rl.data.index import Part
from slurm_rl.data.stream import open_parts
from slurm_rl.data.tokenizer import LightTokenizer
from slurm_rl.errors import InputError
from slurm_rl.preflight.sources import check_names, read_sources
from slurm_rl.rundir.stages import Stage

SAMPLED_ROWS = 512


def from_data(config: Config, prompt: int | None, reply: int | None) -> tuple[Config, int | None, int | None]:
    """The config with `steps` in place of its epochs, and the mean lengths that were not given, if the data tell."""
    measures = config.offline and reply is None
    if not (config.trainer.epochs or measures) or any(map(is_hub_name, config.data.paths)):
        return config, prompt, reply
    check_names(config.data)
    with tempfile.TemporaryDirectory() as scratch:
        parts = [part for part in read_sources(config, None, scratch=scratch) if part.use == "train"]
        if measures and not any(part.image_bases for part in parts) and (tokenizer := _tokenizer(config)):
            prompt, reply = _lengths(config, parts, tokenizer, prompt)
    return with_steps(config, sum(len(part.rows) for part in parts)), prompt, reply


def _tokenizer(config: Config) -> LightTokenizer | None:
    """None if the model's tokenizer is out of reach, since a plan needs only its config.json."""
    name, template = config.model.name, config.model.chat_template
    try:
        if stage := Stage.named(name):
            return LightTokenizer(stage.base, template or stage.template)
        folder = fetch_files(name, ["*.json", "*.jinja"], "model.name") if is_hub_name(name) else Path(name)
        return LightTokenizer(folder, template)
    except InputError:
        return None


def _lengths(config: Config, parts: list[Part], tokenizer: LightTokenizer, prompt: int | None) -> tuple[int, int]:
    """Over the first rows that the run would draw. A chat that becomes several samples counts as one long one."""
    try:
        stream, _ = open_parts(parts, tokenizer.folder, config, tokenizer)
    except ValueError as error:
        raise InputError(f"model.name: {error}") from None
    assert stream
    rows = [stream[at].samples for at in range(SAMPLED_ROWS)]
    prompt = prompt or round(fmean(len(samples[0].prompt) for samples in rows))
    tokens = fmean(sum(one.tokens for one in samples) for samples in rows) / config.sequences_together
    return prompt, max(min(round(tokens), config.model.max_seq_len) - prompt, 1)
