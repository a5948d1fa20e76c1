#!/usr/bin/env bash
# Sets up .venv, converts a small real MoE to NVFP4, serves it on loopback, and prints its answer to a question.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

question=${1:-What is the capital of France, and which river runs through it?}
model=.demo/granite-nvfp4
log=.demo/server.log
fp4-moe convert ibm-granite/granite-3.1-1b-a400m-instruct "$model" --method rtn

port=$(python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
echo "Starting vLLM on 127.0.0.1:$port; its log is $log."
VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 \
    fp4-moe serve "$model" --host 127.0.0.1 --port "$port" --max-model-len 2048 --max-num-seqs 8 \
    --additional-config '{"fp4_moe": {"activations": "nvfp4"}}' >"$log" 2>&1 &
server=$!
trap 'kill "$server" 2>/dev/null && wait "$server" || true' EXIT

if ! python scripts/ask.py "http://127.0.0.1:$port" "$server" "$question"; then
    tail -n 40 "$log" >&2
    exit 1
fi
grep -o -m 1 "fp4_moe: .*" "$log" || true
