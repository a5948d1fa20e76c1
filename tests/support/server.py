"""A real `vllm serve` on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would be compiled with nvcc first
}
FULL_GRAPHS = ["-cc", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}']
PROMPTS = torch.randint(3, 256, (3, 20), generator=torch.Generator().manual_seed(0)).tolist()
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    log: Path

    def post(self, path, body, **headers):
        headers["Content-Type"] = "application/json"
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with _DIRECT.open(request, timeout=300) as reply:
            return json.loads(reply.read() or "null")

    def generate(self, prompts=PROMPTS, new_tokens=4, adapter=None):
        """The whole sequences, and the log-probability of each token but their first: prefill, then decode."""
        body = {
            "prompt": prompts,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "prompt_logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        if adapter:
            body["model"] = adapter
        sequences, scores = [], []
        for prompt, choice in zip(prompts, self.post("/v1/completions", body)["choices"], strict=True):
            given = zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True)
            sequences.append(prompt + choice["token_ids"])
            scores.append(
                [entry[str(token)]["logprob"] for entry, token in given] + choice["logprobs"]["token_logprobs"]
            )
        return torch.tensor(sequences), torch.tensor(scores)


@contextlib.contextmanager
def serving(folder, log, *flags, gpu=False, stock_command=False, environment=(), **options):
    """Through `vllm serve` itself on a GPU or with `stock_command`, and otherwise through `fp4-moe serve`."""
    port = free_port()
    program = ["vllm.entrypoints.cli.main" if gpu or stock_command else "fp4_moe_plugin", "serve", str(folder)]
    command = [sys.executable, "-m", *program, "--quantization", "fp4_moe", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--max-model-len", "256", "--max-num-seqs", "8", "--max-num-batched-tokens", "256"]
    command += ["--kv-cache-memory-bytes", "20000000", "--additional-config", json.dumps({"fp4_moe": options})]
    if not (folder / "tokenizer.json").exists():
        command.append("--skip-tokenizer-init")
    if gpu:
        command += ["--attention-backend", "TRITON_ATTN", "--gpu-memory-utilization", "0.05"]
    command += flags
    environment = os.environ | LOOPBACK | {"FP4_MOE_CPU": str(int(not gpu))} | dict(environment)
    server = Server(f"http://127.0.0.1:{port}", log)
    with running(command, environment, server):
        yield server


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, environment, server):
    """Starts the command, waits until `server` answers, and ends all its processes afterwards."""
    with server.log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while not _is_up(server.url):
            assert process.poll() is None and time.monotonic() < deadline, server.log.read_text()[-6000:]
            time.sleep(0.3)
        yield
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the session that was started above
        process.wait()


def support_on_path():
    """The environment in which a server can import `support`."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


def _is_up(url):
    try:
        return _DIRECT.open(f"{url}/health", timeout=5).status == 200
    except OSError:
        return False


def transformers_scores(folder, sequences):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        scores = model(sequences).logits[:, :-1].log_softmax(-1)
    return scores.gather(2, sequences[:, 1:, None])[..., 0]
