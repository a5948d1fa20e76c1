# Sourced after setup.sh. Makes .venv-sglang, in which SGLang runs on a CPU.
# SGLang's pins conflict with vLLM's, so it goes in alone, and borrows its libraries from the active environment.
if ! cat pyproject.toml scripts/setup_sglang.sh | cmp -s - .venv-sglang/installed.txt; then
    python -m venv --clear --without-pip .venv-sglang
    uv pip install --quiet --python .venv-sglang/bin/python --no-deps sglang==1.0.1 gguf soundfile==0.13.1 --editable .
    libraries='import sysconfig; print(sysconfig.get_path("purelib"))'
    # Python runs these lines as it starts. The second hides vLLM, which SGLang would import if it could.
    cat >"$(.venv-sglang/bin/python -c "$libraries")/borrowed.pth" <<END
$(python -c "$libraries")
import sys; sys.modules["vllm"] = None
END
    cat pyproject.toml scripts/setup_sglang.sh >.venv-sglang/installed.txt
fi
