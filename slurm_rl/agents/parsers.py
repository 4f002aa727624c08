"""The names of vLLM's tool and reasoning parsers, so that a misspelt one is found before the queue."""

import ast
import difflib
import importlib.util
from pathlib import Path

from slurm_rl.config import Config
from slurm_rl.config.env import Env
from slurm_rl.errors import InputError

_PACKAGES = {"tool_parser": "tool_parsers", "reasoning_parser": "reasoning"}
# Those of the newest supported vLLM, for replicas whose own cannot be read on the login node.
NEWEST = {
    "tool_parser": (
        "apertus beam cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41 "
        "dots ergo ernie45 functiongemma gemma4 gigachat3 glm45 glm47 granite granite-20b-fc granite4 "
        "granite_toolcall_parser hermes hf hunyuan_a13b hy_v3 hy_v4 inkling internlm jamba k2_horizon kimi_k2 kimi_k3 "
        "lfm2 ling3 llama3_json llama4_json llama4_pythonic longcat mimo minicpm5 minimax_m2 minimax_m3 mistral muse "
        "muse_glimmer musespark olmo3 openai phi4_mini_json plamo3 poolside_v1 pythonic qwen3_coder qwen3_json "
        "qwen3_xml qwen4 ripple seed_oss step3 step3p5 step5 xlam zaya zaya_xml "
    ),
    "reasoning_parser": (
        "beam cohere_command3 cohere_command4 deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ergo ernie45 gemma4 "
        "glm45 glm47 granite granite_thinking_parser hf holo2 hunyuan_a13b hy_v3 hy_v4 inkling k2_horizon kimi_k2 "
        "kimi_k3 ling3 mimo minicpmv minimax_m2 minimax_m2_append_think minimax_m3 mistral muse muse_glimmer musespark "
        "nemotron_v3 olmo3 openai_gptoss plamo3 poolside_v1 qwen3 qwen4 ripple seed_oss step3 step3p5 step5 zaya "
    ),
}


def installed(key: str) -> list[str]:
    """The names in the source of this Python's vLLM, if it has one. Importing it would take 20 s."""
    if not ((spec := importlib.util.find_spec("vllm")) and spec.origin):
        return []
    nodes = ast.walk(ast.parse(Path(spec.origin).with_name(_PACKAGES[key]).joinpath("__init__.py").read_bytes()))
    return [one.value for node in nodes if isinstance(node, ast.Dict) for one in node.keys]  # type: ignore[union-attr]


def check_parsers(config: Config, settings: Env) -> None:
    resources = config.launcher.resources("generator")
    for key in _PACKAGES:
        if name := getattr(settings, key):
            known = ([] if resources.container or resources.python else installed(key)) or NEWEST[key].split()
            if name not in known:
                near = difflib.get_close_matches(name, known)
                remedy = f"did you mean {' or '.join(near)}?" if near else f"choose from {', '.join(known)}"
                raise InputError(f"env.{key} = {name}: vLLM has no parser of that name; {remedy}")
