"""The command-line arguments by which a config is given."""

import argparse


def config_arguments(program: str, description: str | None, *, optional: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("config", nargs="?" if optional else None, help="a YAML file, or the name of one in configs/")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as trainer.lr=1e-6")
    parser.add_argument("--launcher", metavar="NAME|FILE", help="where to run, in place of the config's launcher")
    return parser
