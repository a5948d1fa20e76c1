"""`servers MODEL LOGS` writes a checkpoint in MODEL, serves it with and without the flag, and compares the two."""

import json
import math
import random
import socket
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from fp4_moe_plugin.bench.shapes import SHAPES, Shape
from fp4_moe_plugin.gpu_report.programs.checkpoint import RandomModel, write_checkpoint
from fp4_moe_plugin.gpu_report.programs.machine import describe
from fp4_moe_plugin.gpu_report.programs.server import Server
from fp4_moe_plugin.gpu_report.results import WITH_FLAG, WITHOUT_FLAG, WORKLOADS

_ROUNDS = 3
_SCORED_TOKENS = 256
_SHORT_PROMPT = 8
_MOST_LAYERS = 24  # half of Qwen3-30B: 9 GB to write, and to load twice
_GIB_FOR_A_LAYER = 0.4
_GIB_BESIDE_THE_LAYERS = 3

# Triton attention and no torch.compile: they need nothing but PyTorch and Triton, and start soonest.
_GPU_FLAGS = {
    "--attention-backend": "TRITON_ATTN",
    "--compilation-config": '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}',
    "--gpu-memory-utilization": "0.25",  # only what must be free at the start, since the KV cache has a size
}


@dataclass(frozen=True)
class Load:
    clients: int
    new_tokens: int
    long_prompt: int


def emit(**record: object) -> None:
    print(json.dumps(record), flush=True)


def disagreement(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The RMS difference, over the spread of `theirs`."""
    return math.dist(ours, theirs) / math.sqrt(len(theirs)) / statistics.pstdev(theirs)


class ServerComparison:
    """Scores and times the two servers. One that fails is recorded and dropped, and the other goes on."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.random = random.Random(0)
        self.scored_prompt = self._prompt(_SCORED_TOKENS)
        self.scores: dict[str, list[float]] = {}
        self.starting: list[Server] = []
        self.ready: list[Server] = []

    def _prompt(self, length: int) -> list[int]:
        return self.random.choices(range(self.vocabulary), k=length)

    @contextmanager
    def _dropping_on_failure(self, server: Server) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = server.find_in_log(r"\b\w+Error: .*") or "no error"
            emit(server=server.name, failure=f"failed ({error}). logs/{server.log.name} has {cause}")
            self.starting = [other for other in self.starting if other is not server]
            self.ready = [other for other in self.ready if other is not server]
            server.stop()

    def wait_for_answers(self) -> None:
        """Each server is scored as soon as it is up, so that this is on record even if the other never is."""
        while self.starting:
            for server in list(self.starting):
                with self._dropping_on_failure(server):
                    if server.is_up():
                        self._score(server)
                        self.starting.remove(server)
                        self.ready.append(server)
            time.sleep(0.2)

    def _score(self, server: Server) -> None:
        scores = server.log_probabilities(self.scored_prompt)
        if not all(map(math.isfinite, scores)) or len(set(scores)) == 1:
            raise RuntimeError("its log-probabilities are all alike, or not finite")
        ours = server.find_in_log(r"fp4_moe: weights .*")
        if server.name == WITH_FLAG and not ours:
            raise RuntimeError("the plugin did not take the experts")
        if server.name != WITH_FLAG and ours:
            raise RuntimeError("the plugin took the experts")
        kernels = ours or server.find_in_log(r"(?i)Using \S+ [\w ]*MoE backend") or ""
        emit(server=server.name, seconds=time.monotonic() - server.began, kernels=kernels)
        if fallback := server.find_in_log(r"\w+ kernels failed their self-check.*"):
            emit(server=server.name, failure=f"says that its {fallback}")
        self.scores[server.name] = scores
        if len(self.scores) == 2:
            emit(disagreement=disagreement(self.scores[WITH_FLAG], self.scores[WITHOUT_FLAG]))

    def time(self, load: Load) -> None:
        one_client, many_clients, long_prompt = WORKLOADS
        for workload, clients in ((one_client, 1), (many_clients, load.clients)):
            prompts = [self._prompt(_SHORT_PROMPT) for _ in range(clients)]
            self._time_in_turns(workload, prompts, load.new_tokens, counted=clients * load.new_tokens)
        self._time_in_turns(long_prompt, [self._prompt(load.long_prompt)], new_tokens=1, counted=load.long_prompt)

    def _time_in_turns(self, workload: str, prompts: list[list[int]], new_tokens: int, counted: int) -> None:
        seconds = defaultdict(list)
        for _ in range(1 + _ROUNDS):  # the first round may compile
            for server in list(self.ready):
                with self._dropping_on_failure(server):
                    seconds[server.name].append(server.seconds_for(prompts, new_tokens))
        for server in self.ready:
            rate = counted / statistics.median(seconds[server.name][1:])
            emit(server=server.name, workload=workload, tokens_per_second=rate)


def gpu_model(free_gib: float) -> RandomModel:
    """Qwen3-30B's layers, as many as let each server keep to a third of the free memory."""
    layers = int((free_gib / 3 - _GIB_BESIDE_THE_LAYERS) / _GIB_FOR_A_LAYER)
    layers = max(2, min(_MOST_LAYERS, layers))
    return RandomModel(SHAPES["qwen3-30b"], layers=layers, heads=32, kv_heads=4, head_size=128, vocabulary=32768)


def shared_flags(load: Load, has_gpu: bool) -> list[str]:
    flags = {
        "--max-model-len": str(load.long_prompt + load.new_tokens),
        "--max-num-batched-tokens": str(load.long_prompt),
        "--max-num-seqs": str(load.clients),
        "--kv-cache-memory-bytes": str(2**30 if has_gpu else 2**26),
    }
    switches = ["--skip-tokenizer-init", "--no-enable-prefix-caching"]
    if has_gpu:
        flags |= _GPU_FLAGS
    else:
        switches.append("--enforce-eager")
    return switches + [word for pair in flags.items() for word in pair]


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def main(folder: Path, logs: Path) -> None:
    host = describe()
    ours = folder / "nvfp4"
    if host.gpu:
        theirs = ours
        model = gpu_model(host.free_gib)
        load = Load(clients=32, new_tokens=128, long_prompt=2048)
        emit(model=str(model))
        write_checkpoint(model, ours, torch.device("cuda:0"))
        torch.cuda.empty_cache()
    else:
        model = RandomModel(
            Shape(hidden=128, intermediate=64, experts=8, top_k=2),
            layers=2,
            heads=4,
            kv_heads=2,
            head_size=32,
            vocabulary=512,
        )
        load = Load(clients=4, new_tokens=4, long_prompt=_SCORED_TOKENS)
        emit(model=f"{model}. vLLM has no FP4 experts on a CPU, so without the flag they are decoded to BF16")
        theirs = folder / "bf16"
        write_checkpoint(model, ours, torch.device("cpu"))
        write_checkpoint(model, theirs, torch.device("cpu"), decoded=True)
    arguments = {WITH_FLAG: [str(ours), "--quantization", "fp4_moe"], WITHOUT_FLAG: [str(theirs)]}
    comparison = ServerComparison(model.vocabulary)
    with ExitStack() as stack:
        for (name, own), port in zip(arguments.items(), _free_ports(2), strict=True):
            server = Server(name, [*own, *shared_flags(load, bool(host.gpu))], port, logs / f"server-{name}.log")
            stack.callback(server.stop)
            comparison.starting.append(server)
            if host.capability >= 100:  # there vLLM tunes its MoE kernels as it starts, which needs an idle GPU
                comparison.wait_for_answers()
        comparison.wait_for_answers()
        comparison.time(load)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
