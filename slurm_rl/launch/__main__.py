import sys

from slurm_rl.cli import main

sys.exit(main(["launch", *sys.argv[1:]]))
