# Sourced by the other scripts. Installs the project in .venv, activates it, and moves to the project's root.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))'; then
    echo "Python 3.11 to 3.14 is needed. Name one in PYTHON, such as PYTHON=python3.12." >&2
    exit 1
fi
unset PYTHONDONTWRITEBYTECODE # without bytecode, each vLLM process starts several times slower
if ! cmp -s pyproject.toml .venv/installed.toml; then
    [ -x .venv/bin/pip ] || "$python" -m venv .venv
    [ -x .venv/bin/uv ] || .venv/bin/pip install --quiet uv
    .venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode --editable '.[dev]'
    cp pyproject.toml .venv/installed.toml
fi
export PATH="$PWD/.venv/bin:$PATH"
