"""Gives the verdict of `check --model` on each folder of a folder, in one process: parity_cases.py ROOT"""

import sys
from pathlib import Path
from unittest import mock

from slurm_rl.parity.__main__ import one_rank  # adapts Megatron-Core, so it comes first

# isort: split
from slurm_rl.errors import InputError
from slurm_rl.parity.verdict import check_model
from slurm_rl.trainer.layers import Norm

ranks = one_rank()
for folder in sorted(Path(sys.argv[1]).iterdir()):
    family = folder / "family.py"
    with mock.patch.object(Norm, "forward", Norm.forward):  # one family's file damages it
        try:
            verdict = check_model(folder, str(family) if family.exists() else None, ranks)
        except InputError as error:
            verdict = f"error: {error}"
    (folder / "verdict").write_text(verdict)
    print(f"{folder.name}: {verdict}", flush=True)
