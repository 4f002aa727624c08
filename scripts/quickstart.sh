#!/usr/bin/env bash
# Install what is missing, then run the quick start. Arguments are config overrides: scripts/quickstart.sh seed=2
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh
exec .venv/bin/python -m slurm_rl.launch configs/quickstart.yaml "$@"
