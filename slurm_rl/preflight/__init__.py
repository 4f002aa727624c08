"""What can be found wrong before the queue, without an engine. The run directory is written only if all holds."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from slurm_rl.config import Config
from slurm_rl.config.launcher import GPU_ROLES, Resources
from slurm_rl.config.load import with_steps
from slurm_rl.config.placement import place
from slurm_rl.config.sandbox import Sandbox
from slurm_rl.data import index
from slurm_rl.data.fetch import is_hub_name
from slurm_rl.data.tokenizer import LightTokenizer
from slurm_rl.errors import InputError, Problems
from slurm_rl.hooks import run_hook
from slurm_rl.models import folder as model_folder
from slurm_rl.models import trained_spec
from slurm_rl.models.layout import check_layout
from slurm_rl.models.spec import ModelSpec
from slurm_rl.planner.host import check_host_memory, pinned_memory
from slurm_rl.planner.memory import check_memory
from slurm_rl.planner.sizes import Sizes, known_spec
from slurm_rl.preflight import adapters, models
from slurm_rl.preflight.drafts import check_draft
from slurm_rl.preflight.engines import check_options, check_role
from slurm_rl.preflight.hosted import check_hosted
from slurm_rl.preflight.images import with_images
from slurm_rl.preflight.rewards import check_env
from slurm_rl.preflight.sources import check_names, read_sources
from slurm_rl.preflight.warnings import check_disk, check_fp8, warnings_about
from slurm_rl.rewards.code import Code
from slurm_rl.rewards.stored import keep_code
from slurm_rl.rundir.inputs import POLICY
from slurm_rl.rundir.run import Inputs, RunDir
from slurm_rl.slurm.owner import check_unowned
from slurm_rl.slurm.site import trainer_node_gib

Check = Callable[[Config, Inputs | None], None]


@dataclass(frozen=True)
class Found:
    """What the checks have read. `inputs` is known only if nothing was left on the hub."""

    config: Config  # with `steps` in place of epochs, if all data have been read
    parts: list[index.Part]
    rewards: dict[str, Code]
    inputs: Inputs | None
    spec: ModelSpec | None
    warnings: list[str] = field(default_factory=list)  # about memory, and from the run's hook


def examine(
    config: Config,
    problems: Problems,
    *,
    fetch: bool,
    own_job: str | None = None,
    ask_slurm: bool = True,
    after: RunDir | None = None,
) -> Found:
    """Makes all checks, and raises what they find together with `problems`.

    Once there is any, it fetches nothing more. `after` is a run that will have finished before this one starts.
    """
    run, attempt = RunDir(Path(config.run_dir)), problems.attempt
    located: dict[str, models.Located | None] = {}

    def find(model: str, *, fetch: bool) -> None:
        check_shape = partial(_check_shape, config) if model == POLICY else lambda _: None
        located[model] = models.locate(config, model, after, fetch=fetch, check_shape=check_shape)

    for key in models.names(config):
        attempt(partial(find, fetch=False), key)
    for role in GPU_ROLES:
        attempt(_check_interpreter, config.launcher.resources(role))
    if config.sandbox:
        attempt(_check_interpreter, config.launcher.resources("sandbox"))
        attempt(_check_sandbox, config, config.sandbox)
    if adapted := attempt(adapters.locate, config, fetch=fetch):
        attempt(run.check, config := adapted, None)
    if fetch:
        attempt(check_unowned, run, own_job)
    has_data = problems.passes(partial(check_names, trains=not config.evaluation), config.data)

    for key in [key for key, one in located.items() if not one]:
        attempt(partial(find, fetch=fetch and not problems.found), key)
    policy = located.get(POLICY)
    model, spec, tokenizer, inputs, tight, known = policy and policy.folder, None, None, None, None, None
    if policy and model:
        if spec := attempt(trained_spec, model, config):
            tight = attempt(_check_fit, config, spec)
            attempt(model_folder.check_tensors, model, spec, config.model.family)
            attempt(adapters.check, config, spec, policy)
            attempt(check_disk, config, spec)
        attempt(model_folder.stop_tokens, model)
        tokenizer = attempt(LightTokenizer, model, config.model.chat_template or policy.template)
    elif POLICY in located and not (fetch or config.model.family) and (known := known_spec(config.model.name)):
        tight = attempt(_check_fit, config, known)
    if tight is not None and (shape := spec or known):
        tight += attempt(_check_host, config, shape, ask_slurm) or []
    with tempfile.TemporaryDirectory() as scratch:
        whole = fetch and not problems.found
        parts = attempt(read_sources, config, tokenizer, scratch=None if whole else scratch) if has_data else None
        if parts and (whole or not any(map(is_hub_name, config.data.paths))):
            rows = sum(len(part.rows) for part in parts if part.use == "train")
            config = (attempt(with_steps, config, rows) if rows else None) or config
            if model and spec and (seeing := attempt(with_images, config, parts, model) or config) is not config:
                config, spec = seeing, trained_spec(model, seeing)
                tight = attempt(_check_fit, config, spec)  # again, now with the tower
                tight = None if tight is None else tight + (attempt(_check_host, config, spec, ask_slurm) or [])
        draft = attempt(check_draft, config, model, spec, fetch=whole) if model and spec else None
        at_hand = {key: one for key, one in located.items() if one}
        for key in (key for key in at_hand if key != POLICY):
            attempt(check_hosted, config, key, at_hand[key], tokenizer, parts or [])
        if whole and parts and at_hand.keys() == models.names(config).keys():
            inputs = replace(_inputs(config, at_hand, parts, after), draft=draft)
            attempt(run.check, config, inputs)
        breaches = attempt(run_hook(config).check, run, parts or [], spec)
        complete = inputs and not problems.found and run.is_complete(config)
        rewards = None if complete else attempt(check_env, config, parts or [], model if tokenizer else None)
    problems.raise_any()
    return Found(config, parts or [], rewards or {}, inputs, spec, (tight or []) + (breaches or []))


def prepare(
    config: Config,
    own_job: str | None = None,
    problems: Problems | None = None,
    check: Check | None = None,
    after: RunDir | None = None,
) -> RunDir | None:
    """The run directory, ready for a supervisor; None if its run is complete.

    The caller's own `check` is made before the model is fetched, and again with the inputs.
    """
    problems = problems or Problems()
    if check:
        problems.attempt(check, config, None)
    run, found = RunDir(Path(config.run_dir)), examine(config, problems, fetch=True, own_job=own_job, after=after)
    if run.is_complete(config := found.config):
        if met := config.validation.reached(run.metrics.read()):
            print(f"{run.path} has met its target at step {met['step']}. To go on, raise or remove validation.target.")
        else:
            print(f"{run.path} has reached step {run.checkpoints.progress().step} already. To go on, set steps higher.")
        return None
    check_unowned(run, own_job)  # again, since fetching and scanning may have taken minutes
    assert found.inputs
    if check:
        check(config, found.inputs)
    run.record(adapters.with_copy(config), found.inputs)
    adapters.keep(config)
    keep_code(run, found.rewards)
    index.save(found.parts, run.path)
    for warning in (*warnings_about(config, found.spec), *found.warnings):
        print(f"warning: {warning}", file=sys.stderr)
    return run


def describe_data(run: RunDir) -> str:
    return "\n".join(part.describe() for part in index.load(run.path))


def check_offline(config: Config, after: RunDir | None = None) -> list[str]:
    """The checks of `prepare` that fetch and write nothing. Returns what they have to say."""
    problems = Problems()
    for role in place(config).roles:
        problems.attempt(check_options, config, role)
    return notes(config, examine(config, problems, fetch=False, ask_slurm=False, after=after))


def notes(config: Config, found: Found) -> list[str]:
    lines = [part.describe() for part in found.parts]
    named = [*models.names(config).values(), *config.data.paths]
    named += [draft.name] if (draft := config.generator.draft) and draft.name else []
    if not found.inputs and (unseen := list(filter(is_hub_name, named))):
        lines.append(f"Only a launch or a full `check` fetches and checks {', '.join(dict.fromkeys(unseen))}.")
    if config.trainer.epochs and not found.config.trainer.epochs:
        steps, rows = found.config.steps, sum(len(part.rows) for part in found.parts if part.use == "train")
        lines.append(f"trainer.epochs = {config.trainer.epochs:g} makes {steps:,} step{'s' * (steps > 1)}.")
        if config.offline and rows < config.batch_size:
            lines.append(
                f"warning: a step of {config.batch_size:,} rows repeats some of the {rows:,}; lower trainer.batch_size"
            )
    return lines + [f"warning: {warning}" for warning in (*warnings_about(found.config, found.spec), *found.warnings)]


def check_engines(config: Config) -> None:
    problems = Problems()
    for role in place(config).roles:
        problems.attempt(check_role, config, role)
    problems.raise_any()


def _inputs(
    config: Config, located: dict[str, models.Located], parts: list[index.Part], after: RunDir | None
) -> Inputs:
    policy, folders = located[POLICY], {key: str(one.folder) for key, one in located.items()}
    digest = policy.stage.digest if policy.stage else model_folder.digest(policy.folder)
    pending = {key: name for key, name in models.names(config).items() if located[key].stage}
    return Inputs(
        folders.pop(POLICY),
        index.mounts(parts),
        digest,
        index.train_digest(parts),
        folders,
        pending,
        str(after.path) if after else None,
    )


def _check_shape(config: Config, folder: Path) -> None:
    config = config.model_copy(update={"data": config.data.model_copy(update={"images": None})})  # it has no files yet
    _check_fit(config, spec := trained_spec(folder, config))
    _check_host(config, spec, ask_slurm=True)


def _check_fit(config: Config, spec: ModelSpec) -> list[str]:
    check_layout(config, spec)
    return [] if config.evaluation else check_fp8(config, spec) + check_memory(config, spec)


def _check_host(config: Config, spec: ModelSpec, ask_slurm: bool) -> list[str]:
    if config.evaluation:
        return []
    sizes = Sizes.of(spec)
    # The allowance for programs is rough, and would by itself warn of every small run on a small node.
    if not config.launcher.resources("trainer").gpus_per_node or sum(pinned_memory(config, sizes).values()) < 1:
        return []
    return check_host_memory(config, sizes, trainer_node_gib(config) if ask_slurm else None)


def _check_interpreter(resources: Resources) -> None:
    if container := resources.container:
        is_file = container.image.startswith(("/", "./")) or container.image.endswith((".sif", ".sqsh"))
        if is_file and "://" not in container.image and not os.path.exists(container.image):
            raise InputError(f"launcher.container.image = {container.image}: does not exist; correct the path")
    elif resources.python and not shutil.which(os.path.expanduser(resources.python)):
        raise InputError(f"launcher.python = {resources.python}: no such program; give the path of a Python")


def _check_sandbox(config: Config, sandbox: Sandbox) -> None:
    if sandbox.images and not os.path.isdir(sandbox.images):
        raise InputError(f"sandbox.images = {sandbox.images}: is not a folder; correct the path")
    found = shutil.which("apptainer", path=config.launcher.resources("sandbox").env.get("PATH"))
    if sandbox.trial and not (found or config.launcher.setup or sandbox.run_model_commands_unprotected_on_the_host):
        raise InputError(
            "sandbox: apptainer is not on the PATH; install it, load it in launcher.setup, "
            "or set sandbox.trial: false if only the compute nodes have it"
        )
