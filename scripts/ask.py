"""Part of demo.sh: `ask.py URL PID QUESTION` waits for the server that process PID runs, and streams its answer."""

import json
import os
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(url: str, pid: int) -> None:
    deadline = time.monotonic() + 1200
    while True:
        try:
            os.kill(pid, 0)
            DIRECT.open(f"{url}/health", timeout=10)
            return
        except OSError as error:
            if isinstance(error, ProcessLookupError) or time.monotonic() > deadline:
                sys.exit("The server did not start. Its log ends:")
            time.sleep(1)


def stream(url: str, question: str, most_tokens: int) -> Iterator[dict[str, Any]]:
    """The server's events. Most tell how many tokens there are so far."""
    body = {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": most_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    for line in DIRECT.open(request, timeout=600):
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                sys.exit(f"\nThe server failed: {event['error']}. Its log ends:")
            yield event


def ask(url: str, question: str) -> None:
    print(f"\nQ: {question}\nA: ", end="", flush=True)
    arrivals: dict[int, float] = {}  # when the answer first had so many tokens
    for event in stream(url, question, most_tokens=200):
        for choice in event["choices"]:
            print(choice["delta"].get("content") or "", end="", flush=True)
        if tokens := (event.get("usage") or {}).get("completion_tokens"):
            arrivals.setdefault(tokens, time.monotonic())
    print("\n")
    if len(arrivals) > 1:
        first = min(arrivals)
        last = max(arrivals)
        rate = (last - first) / (arrivals[last] - arrivals[first])
        print(f"{last} tokens, at {rate:.1f} tokens a second.")


if __name__ == "__main__":
    url, pid, question = sys.argv[1:]
    wait_for(url, int(pid))
    ask(url, question)
