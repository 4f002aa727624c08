"""Tasks as token ids. This is the only place where text is tokenised."""

import logging
from array import array
from typing import Any

from slurm_rl.config.schema import Data
from slurm_rl.data.tasks import Task, TaskFile
from slurm_rl.errors import InputError

log = logging.getLogger(__name__)


def encode(task: Task, tokenizer: Any, settings: Data) -> list[int]:
    prompt = task.prompt
    if isinstance(prompt, str):
        prompt = (settings.prompt_template or "{prompt}").replace("{prompt}", prompt)  # LaTeX is full of braces
        if settings.chat_template is False or not tokenizer.chat_template:
            return tokenizer.encode(prompt)
        prompt = [{"role": "user", "content": prompt}]
    if settings.system_prompt is not None and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": settings.system_prompt}, *prompt]
    text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)  # the template writes its own BOS


class Prompts:
    """The tasks of one file that leave room for a reply."""

    def __init__(self, file: TaskFile, tokenizer: Any, settings: Data, max_seq_len: int) -> None:
        self._file, self._tokenizer, self._settings = file, tokenizer, settings
        # A token spans at least a byte, so most rows are seen to fit without being tokenised. The factor
        # allows for tokenizers that normalise a character into several.
        frame = len(encode(Task("?", ""), tokenizer, settings))
        copies = (settings.prompt_template or "{prompt}").count("{prompt}")
        self._rows, self.dropped = array("q"), 0
        for row, task in enumerate(self._file.scan()):
            short = isinstance(task.prompt, str) and frame + 2 * copies * len(task.prompt.encode()) < max_seq_len
            if short or len(encode(task, tokenizer, settings)) < max_seq_len:
                self._rows.append(row)
            else:
                self.dropped += 1
        if not self._rows:
            raise InputError(
                f"{file.path}: no prompt leaves room for a reply; raise model.max_seq_len from {max_seq_len}"
            )
        log.info("%s: %d prompts; %d more were dropped as too long", file.path, len(self), self.dropped)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Task, list[int]]:
        task = self._file[self._rows[index]]
        return task, encode(task, self._tokenizer, self._settings)
