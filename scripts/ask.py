"""Part of demo.sh: `ask.py URL PID QUESTION` waits for the server that process PID runs, and asks it."""

import json
import os
import sys
import time
import urllib.request

url, pid, question = sys.argv[1:]
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
deadline = time.monotonic() + 1200
while True:
    try:
        os.kill(int(pid), 0)
        direct.open(f"{url}/health", timeout=10)
        break
    except OSError as error:
        if isinstance(error, ProcessLookupError) or time.monotonic() > deadline:
            sys.exit("The server did not start. Its log ends:")
        time.sleep(1)

body = {"messages": [{"role": "user", "content": question}], "max_tokens": 80, "temperature": 0}
headers = {"Content-Type": "application/json"}
request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
answer = json.load(direct.open(request, timeout=600))["choices"][0]["message"]["content"]
print(f"\nQ: {question}\nA: {answer}\n")
