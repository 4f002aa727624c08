"""From the config to vLLM's command line."""

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from vllm.utils.argparse_utils import FlexibleArgumentParser

from slurm_rl.config.kinds import key_of_hosted
from slurm_rl.config.placement import place
from slurm_rl.config.schema import Draft
from slurm_rl.config.section import merge
from slurm_rl.errors import InputError
from slurm_rl.generator import compat
from slurm_rl.install import patches
from slurm_rl.models import drafts, hosted, load_spec, trained_spec, trained_vision
from slurm_rl.models.folder import FP8_BLOCK, read_json
from slurm_rl.models.layout import quantized
from slurm_rl.models.spec import ModelSpec
from slurm_rl.planner.fit import fit_generator, real_card
from slurm_rl.planner.sizes import Sizes
from slurm_rl.runtime.program import Program

log = logging.getLogger(__name__)


def vllm_arguments(program: Program, port: int) -> Any:
    config, parser = program.config, compat.cli_args.make_arg_parser(FlexibleArgumentParser())
    precision, placement = config.generator.precision, place(config)
    spec = trained_spec(program.inputs.model, config)
    needs_bf16 = compat.DEVICE == "cuda" or spec.recurrent  # its DeltaNet kernels know nothing else
    bf16 = precision in ("bf16", "fp8") or (precision == "auto" and needs_bf16)
    for key, used in [
        ("generator.parallel.ep", config.generator.parallel.ep > 1),
        ("generator.precision = fp8", precision == "fp8"),
        ("trainer.router.replay", config.trainer.router.replay),
    ]:
        if used and compat.DEVICE == "cpu":
            raise InputError(f"{key}: vLLM has this on GPUs only; remove it")
    if compat.DEVICE == "cpu" and (vision := trained_vision(program.inputs.model, config)) and vision.bidirectional:
        raise InputError("model.name: only on a GPU does vLLM let this model's image tokens see each other; use one")
    defaults = {
        **compat.default_options(parser, spec, colocated=placement.colocated, fp8=precision == "fp8"),
        **(_fitted_options(program, spec) if compat.DEVICE == "cuda" else {}),
        "skip_tokenizer_init": True,
        "disable_uvicorn_access_log": True,
        **spec.vllm,
    }
    if "gpu_memory_utilization" in config.generator.vllm:
        defaults.pop("kv_cache_memory_bytes", None)  # it would win
    options = {
        **merge(defaults, config.generator.vllm),
        **_format_options(Path(program.inputs.model), spec, precision == "fp8"),
        "model": program.inputs.model,
        "host": program.host,
        "port": port,
        "dtype": "bfloat16" if bf16 else "float32",
        "max_model_len": config.model.max_seq_len,
        "tensor_parallel_size": config.generator.parallel.tp,
        "pipeline_parallel_size": config.generator.parallel.pp,
        "enable_expert_parallel": config.generator.parallel.ep > 1,
        "enable_return_routed_experts": config.trainer.router.replay,
        "generation_config": "vllm",  # the model's own would bring its top-p and top-k
        "logprobs_mode": "processed_logprobs",  # after temperature: the distribution that was sampled
        "worker_extension_cls": "slurm_rl.generator.receiver.Receiver",
        "middleware": "slurm_rl.generator.route.Front",
    }
    if config.generator.draft:
        options |= _draft_options(program, config.generator.draft, spec, options)
    if placement.nodes_per_replica > 1:
        options |= {
            "nnodes": placement.nodes_per_replica,
            "node_rank": program.part,
            "distributed_executor_backend": "mp",
        }
    arguments = _parse(parser, options, "generator")
    if any(env.tool_parser or env.reasoning_parser for env in (config.env, *config.data.envs().values())):
        arguments.middleware.insert(0, "slurm_rl.generator.parsing.Parsing")  # the last, the guard, is the outermost
    return arguments


def hosted_arguments(program: Program, model: str, port: int) -> Any:
    """The same for a teacher, a judge or a reward model."""
    config, parser = program.config, compat.cli_args.make_arg_parser(FlexibleArgumentParser())
    settings, folder, spec = config.hosted[model], Path(program.inputs.hosted[model]), None
    with contextlib.suppress(InputError):  # vLLM knows more families than the trainer
        spec = load_spec(folder)
    defaults = compat.default_options(parser, spec, colocated=False, fp8="quantization" in settings.vllm)
    # The routes that vLLM gives a pooling model need the tokenizer, though nobody calls them.
    defaults |= {"skip_tokenizer_init": model != "reward-model", "disable_uvicorn_access_log": True}
    defaults |= {name: value for name, value in (spec.vllm if spec else {}).items() if name != "load_format"}
    defaults["dtype"] = "float32" if compat.DEVICE == "cpu" and not (spec and spec.recurrent) else "bfloat16"
    if compat.DEVICE == "cuda" and "gpu_memory_utilization" not in settings.vllm:
        defaults["gpu_memory_utilization"] = 0.8  # the logits of whole prompts take more than vLLM sets aside
        if program.shares_gpu:  # it would size its cache by the free memory, which the others are changing
            gib = compat.card()[1]
            defaults["kv_cache_memory_bytes"] = int(hosted.SHARED_CACHE * gib * 2**30)
            defaults["gpu_memory_utilization"] = hosted.weights_gib(folder) / gib + hosted.SHARED_CACHE
    if model.startswith("teacher"):
        os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"  # by the one token that is never read
    distillation = config.algorithm.distillation
    options = {
        **merge(defaults, settings.vllm),
        "model": str(folder),
        "host": program.host,
        "port": port,
        "max_model_len": hosted.context_length(config, model, folder),
        "tensor_parallel_size": settings.tp,
        "runner": "pooling" if model == "reward-model" else "generate",
        "max_logprobs": max((distillation and distillation.top_k) or 0, 20),
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs" if model == "judge" else "raw_logprobs",
        "worker_extension_cls": "slurm_rl.generator.receiver.Receiver",
        "middleware": "slurm_rl.generator.route.Front",
    }
    return _parse(parser, options, key_of_hosted(model))


def _parse(parser: Any, options: dict[str, Any], section: str) -> Any:
    def refuse(message: str) -> None:
        raise InputError(f"{section}.vllm: {message}")

    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if value is True:
            words.append(f"--{flag}")
        elif value is False:  # a plain switch has no negative form
            words += [f"--no-{flag}"] if f"--no-{flag}" in parser._option_string_actions else []
        elif isinstance(value, list):
            words += [f"--{flag}", *map(str, value)]
        elif value is not None:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    parser.error = refuse
    compat.cli_args.validate_parsed_serve_args(arguments := parser.parse_args(words))
    return arguments


def _fitted_options(program: Program, spec: ModelSpec) -> dict[str, Any]:
    placement, card = place(program.config), real_card(*compat.card())
    sharing = placement.generator.gpus_per_node if program.shares_gpu else 0
    options = fit_generator(program.config, Sizes.of(spec), card, sharing).options
    chosen = ", ".join(f"generator.vllm.{name} = {value}" for name, value in options.items())
    log.info("%s, for %.0f GiB of one %s", chosen or "nothing to choose", card.gib, card.name)
    return options


def _draft_options(program: Program, draft: Draft, spec: ModelSpec, options: dict[str, Any]) -> dict[str, Any]:
    """vLLM's options for speculative decoding.

    After a step with drafted tokens, a recurrent layer has a state for each. vLLM picks the right one only if the next
    step has drafted tokens too. So such a model always drafts, and neither the context's end nor a step's budget of
    tokens may cut a draft off, as a prompt that is split for the prefix cache could.
    """
    if compat.applies(patches.SHARED_NOISE):  # the first runner has no whole CUDA graphs for steps of two lengths
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")
    source = {"method": "eagle3", "model": program.inputs.draft} if draft.name else {"method": "mtp"}
    settings: dict[str, Any] = source | {"num_speculative_tokens": draft.tokens}
    own = {"speculative_config": settings, "worker_extension_cls": "slurm_rl.generator.drafter.DraftingReceiver"}
    if not spec.recurrent:
        few = draft.max_requests
        settings["num_speculative_tokens_per_batch_size"] = [(1, few, draft.tokens), (few + 1, few + 1, 0)]
        return own
    budget = options.get("max_num_seqs", 1024) * (draft.tokens + 1)
    return own | {
        "max_model_len": options["max_model_len"] + draft.margin,
        "max_num_batched_tokens": max(budget, options.get("max_num_batched_tokens", 8192)),
        "enable_prefix_caching": False,
    }


def _format_options(folder: Path, spec: ModelSpec, fp8: bool) -> dict[str, Any]:
    """vLLM's options for the weights' format.

    Where the files' format is not the one to run in, vLLM starts without them. A sync precedes any request.
    """
    blocks = None
    if fp8:
        tensors = spec.tensors | drafts.own_head(spec)
        matrices = {name for name, shape in tensors.items() if len(shape) == 2}  # it would quantise a router too
        blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK] * 2}
        blocks["ignored_layers"] = sorted(name.removesuffix(".weight") for name in matrices - quantized(spec))
    if fp8 or read_json(folder / "config.json").get("quantization_config"):
        return {"hf_overrides": {"quantization_config": blocks}, "load_format": "dummy"}
    return {}
