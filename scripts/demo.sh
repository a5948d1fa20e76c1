#!/usr/bin/env bash
# demo.sh [--engine vllm|sglang] [QUESTION]
# Sets up .venv, converts a small real MoE to NVFP4, serves it on loopback, and prints its answer to a question.
set -euo pipefail

engine=vllm
question="What is the capital of France, and which river runs through it?"
while (($#)); do
    case $1 in
    --engine) engine=${2:-} && shift ;;
    --engine=*) engine=${1#*=} ;;
    *) question=$1 ;;
    esac
    shift || true
done
if [[ $engine != vllm && $engine != sglang ]]; then
    echo "--engine takes vllm or sglang." >&2
    exit 2
fi

source "$(dirname "$0")/setup.sh"
model=.demo/granite-nvfp4
log=.demo/server.log
fp4-moe convert ibm-granite/granite-3.1-1b-a400m-instruct "$model" --method rtn

if [[ $engine == sglang ]]; then
    source scripts/setup_sglang.sh
    echo "SGLang will run on the CPU, since .venv-sglang has none of its GPU libraries."
    serve=(env FP4_MOE_CPU=1 .venv-sglang/bin/fp4-moe serve "$model" --engine sglang --context-length 2048)
else
    serve=(fp4-moe serve "$model" --max-model-len 2048 --max-num-seqs 8)
fi

port=$(python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
echo "Starting the server on 127.0.0.1:$port; its log is $log."
VLLM_HOST_IP=127.0.0.1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 \
    "${serve[@]}" --host 127.0.0.1 --port "$port" \
    --additional-config '{"fp4_moe": {"activations": "nvfp4"}}' >"$log" 2>&1 &
server=$!
trap 'kill "$server" 2>/dev/null && wait "$server" || true' EXIT

if ! python scripts/ask.py "http://127.0.0.1:$port" "$server" "$question"; then
    tail -n 40 "$log" >&2
    exit 1
fi
grep -o -m 1 "fp4_moe: weights .*" "$log" || true
