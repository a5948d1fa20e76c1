#!/usr/bin/env bash
# gpu_report.sh [OUT] [--minutes N]: the GPU tests, the benchmark and the server, in one report. Installs nothing.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=python3
[ ! -x "$root/.venv/bin/python" ] || python=$root/.venv/bin/python
python=${PYTHON:-$python}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "gpu_report: $python is not Python 3.11 or later. Name one that has PyTorch and vLLM in PYTHON." >&2
    exit 2
fi
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" -P -m fp4_moe_plugin.gpu_report "$@"
