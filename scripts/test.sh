#!/usr/bin/env bash
# Sets up .venv and .venv-sglang, then runs lint, types and tests. Arguments go to pytest: -m slow runs the slow tests.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
source scripts/setup_sglang.sh

ruff check .
ruff format --check .
mypy
# Servers and the largest kernel tests each want a whole GPU.
workers=$(python -c 'import torch; print(0 if torch.cuda.is_available() else 2)')
pytest --numprocesses "$workers" --dist loadgroup "$@"
