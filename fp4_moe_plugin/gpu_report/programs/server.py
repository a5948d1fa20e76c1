"""One `vllm serve` on loopback, and the requests that the report sends it."""

import contextlib
import json
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """A running server. It stays in this process's group, so the step's time limit ends it too."""

    def __init__(self, name: str, arguments: Sequence[str], port: int, log: Path) -> None:
        self.name = name
        self.log = log
        self.url = f"http://127.0.0.1:{port}"
        self.began = time.monotonic()
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        with log.open("wb") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file)

    def is_up(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"exited with status {self.process.returncode}")
        try:
            with _DIRECT.open(f"{self.url}/health", timeout=2):
                return True
        except OSError:
            return False

    def stop(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(3)

    def find_in_log(self, pattern: str) -> str | None:
        match = re.search(pattern, self.log.read_text(errors="replace"))
        return match[0] if match else None

    def _complete(self, **body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        with _DIRECT.open(request) as reply:
            return json.load(reply)

    def log_probabilities(self, prompt: list[int]) -> list[float]:
        """The log-probability of each of the prompt's tokens but the first."""
        choice = self._complete(prompt=prompt, max_tokens=1, temperature=0, prompt_logprobs=0)["choices"][0]
        entries = zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True)
        return [entry[str(token)]["logprob"] for entry, token in entries]

    def seconds_for(self, prompts: list[list[int]], new_tokens: int) -> float:
        """Times one request. It samples, since a random model's likeliest tokens repeat and keep to a few experts."""
        began = time.perf_counter()
        reply = self._complete(prompt=prompts, max_tokens=new_tokens, temperature=1, ignore_eos=True)
        seconds = time.perf_counter() - began
        if reply["usage"]["completion_tokens"] != len(prompts) * new_tokens:
            raise RuntimeError(f"gave {reply['usage']['completion_tokens']} of {len(prompts) * new_tokens} tokens")
        return seconds
