"""Find what a launch would refuse, all at once, and submit nothing."""

import shutil
from collections.abc import Sequence

from slurm_rl import preflight
from slurm_rl.config import load_config
from slurm_rl.config.arguments import config_arguments
from slurm_rl.control import launch, on_nodes
from slurm_rl.control.check_model import check_model
from slurm_rl.control.stages import earlier_run
from slurm_rl.preflight.engines import patch_notes
from slurm_rl.slurm import sbatch


def main(argv: Sequence[str]) -> None:
    parser = config_arguments("slurm-rl check", __doc__, optional=True)
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--offline", action="store_true", help="leave out a model and data that are on the hub")
    extent.add_argument("--on-nodes", action="store_true", help="then test GPUs, links and files in a short job")
    extent.add_argument(
        "--model",
        nargs="?",
        const="",
        metavar="NAME|FOLDER",
        help="instead, compare the trainer with transformers on a tiny copy of this model, or of the config's",
    )
    parser.add_argument("--family", metavar="FILE", help="with --model: describes it, as model.family does")
    parser.add_argument("--after", metavar="RUN", help="as for a launch: take that run as finished")
    arguments = parser.parse_intermixed_args(argv)
    if not (arguments.config or arguments.model):
        parser.error("the following arguments are required: config, or --model NAME|FOLDER")
    if arguments.family and arguments.model is None:
        parser.error("--family goes with --model; in a config, set model.family")
    config = load_config(arguments.config, arguments.overrides, arguments.launcher) if arguments.config else None
    if arguments.model is not None or not config:
        name, family = (config.model.name, config.model.family) if config else ("", None)
        print(check_model(arguments.model or name, arguments.family or family, config))
        return
    problems = launch.surroundings(config)
    if config.launcher.kind == "slurm" and shutil.which("sbatch"):
        problems.attempt(sbatch.rehearse, config)
    after = earlier_run(arguments.after, config.run_dir)
    found = preflight.examine(config, problems, fetch=not arguments.offline, after=after)
    lines = preflight.notes(config, found) + patch_notes(config)
    for name, code in found.rewards.items():
        if "example" in code:
            lines.append(f"A trial call of the reward: {name.rpartition(':')[2]}({code['example']})")
    verdict = []
    if arguments.on_nodes:
        assert found.inputs
        verdict.append(on_nodes.check_nodes(found.config, found.inputs))
    print(*lines, "Nothing was found that would stop a launch.", *verdict, sep="\n")
