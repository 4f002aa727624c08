"""What the launch says about rows and settings that cannot be meant, or seldom are."""

import re
from dataclasses import replace

from slurm_rl.config.data import Source
from slurm_rl.config.env import Env
from slurm_rl.data.encoder import Encoder
from slurm_rl.data.tasks import Task
from slurm_rl.data.tokenizer import LightTokenizer
from slurm_rl.errors import InputError

_SENTENCE = re.compile(r"(?<![\\\w])([A-Za-z]{2,},? +){2}[A-Za-z]{2,}")
_UNUSED = ("images", "image", "videos", "tools", "chat_template_kwargs")  # verl or TRL would put them in the prompt


def check_sample(tasks: list[Task], source: Source, env: Env, key: str) -> None:
    """Refuses prompts that the model would get in a form that nobody wants."""
    template = source.prompt_template or ""
    if re.fullmatch(r"\S+\.(txt|md)", source.system_prompt or ""):
        raise InputError(f"data.system_prompt = {source.system_prompt}: takes the text itself, not the name of a file")
    if "{{}}" in template or "{{prompt}}" in template:
        raise InputError("data.prompt_template: double braces would stay double; write {prompt} and \\boxed{}")
    for name in () if env.environment else ("image", "video"):
        unseen = (one for one in tasks if f"<{name}>" in one.text and not (name == "image" and one.images))
        if any(one.columns.get(name) or one.columns.get(f"{name}s") for one in unseen):
            remedy = (
                "use a model that takes images, or set data.images: false"
                if name == "image"
                else "only text and images are supported"
            )
            raise InputError(f"{key}: its prompts refer to {name}s, which the model would not see; {remedy}")


def reply_tags(task: Task, source: Source, tokenizer: LightTokenizer) -> list[str]:
    """How the text that a reward gets differs from what other trainers would give it."""
    encoder = Encoder(tokenizer, source)
    prefill, tags = encoder.replies.prefill(encoder.encode(replace(task, images=()))).strip(), encoder.replies.tags
    notes = [f"rewards get each reply with the {prefill} that ends its prompt"] if prefill else []
    return notes + ([f"rewards see the special tokens {' '.join(tags)}"] if tags else [])


def warnings_about(tasks: list[Task], source: Source, env: Env) -> list[str]:
    """The warnings about a source, judged by a sample of its `tasks`."""
    template, system = source.prompt_template or "", source.system_prompt or ""
    verifiers = {term.name for term in env.terms if term.weight}
    sentences = [task for task in tasks if _SENTENCE.search(task.reference)] if "math" in verifiers else []
    asked = " ".join([template, system, *(task.text for task in tasks)]).lower()
    own_system = any(
        one["role"] == "system" for task in tasks if isinstance(task.prompt, list) for one in task.prompt[:1]
    )
    checks = {
        "answer_line pays only for a line `Answer: ...`, which the prompts do not ask for": (
            "answer_line" in verifiers and "answer:" not in asked
        ),
        "many answers are sentences, which a reply must match word for word": len(sentences) > len(tasks) / 4,
        "rows with a system message of their own do not get data.system_prompt": system and own_system,
        **{
            f"the rows' {name} is no part of the prompt": any(
                task.columns.get(name)
                and not {"tools": task.tools, "image": task.images}.get(name.replace("images", "image"))
                for task in tasks
            )
            for name in _UNUSED
            if not env.environment
        },
    }
    return [note for note, applies in checks.items() if applies]
