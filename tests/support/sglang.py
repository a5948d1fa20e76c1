"""SGLang, from its own environment: a real server, or its model runner alone."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from fp4_moe_plugin.errors import InputError
from support.checkpoints import edited
from support.families import make_family
from support.server import LOOPBACK, PROMPTS, Server, free_port, running

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / ".venv-sglang" / "bin"
ENVIRONMENT = LOOPBACK | {"SGLANG_HOST_IP": "127.0.0.1", "FP4_MOE_CPU": "1"}
FLAG = ("--quantization", "fp4_moe")

needs_sglang = pytest.mark.skipif(not PROGRAMS.exists(), reason="needs .venv-sglang, which scripts/test.sh makes")


# Settings that SGLang reads, which published configs have and Transformers does not write.
_PUBLISHED = {"deepseek_v3": {"moe_layer_freq": 1, "scoring_func": "sigmoid"}}


def make_exact_family(folder, family, **settings):
    """An unquantized model whose experts hold only values that NVFP4 has, so that it is its own twin."""
    model = make_family(folder, family)
    generator = torch.Generator().manual_seed(0)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, parameter in model.named_parameters():
        if ".experts." in name and parameter.ndim == 3:
            magnitudes = grid[torch.randint(8, parameter.shape, generator=generator)]
            magnitudes[..., ::16] = 6  # the largest of each block, whichever way round the matrix is
            magnitudes[..., ::16, :] = 6
            signs = torch.randint(2, parameter.shape, generator=generator) * 2 - 1
            parameter.copy_(signs * magnitudes / 64)
        elif family == "llama4_text" and "q_proj" in name:  # SGLang's text-only class pairs RoPE's columns otherwise
            parameter.zero_()
    model.save_pretrained(folder)
    return edited(folder, folder, **_PUBLISHED.get(family, {}) | settings)


class SglangServer(Server):
    def generate(self, prompts=PROMPTS, new_tokens=4):
        body = {
            "input_ids": prompts,
            "sampling_params": {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        sequences = []
        scores = []
        for answer in self.post("/generate", body):
            entries = answer["meta_info"]["input_token_logprobs"] + answer["meta_info"]["output_token_logprobs"]
            sequences.append([token for _score, token, _text in entries])
            scores.append([score for score, _token, _text in entries[1:]])
        return torch.tensor(sequences), torch.tensor(scores)


@contextlib.contextmanager
def serving(program, arguments, log):
    """`program` is `sglang` or `fp4-moe`, and `arguments` follow its `serve`."""
    port = free_port()
    command = [PROGRAMS / program, "serve", *arguments, "--host", "127.0.0.1", "--port", port, "--skip-tokenizer-init"]
    server = SglangServer(f"http://127.0.0.1:{port}", log)
    with running([str(word) for word in command], os.environ | ENVIRONMENT, server):
        yield server


@contextlib.contextmanager
def worker():
    """Calls a function of `sglang_worker` by name. A refusal there is an `InputError` here."""
    reading, writing = os.pipe()
    command = [PROGRAMS / "python", "-P", Path(__file__).with_name("sglang_worker.py"), str(writing)]
    environment = os.environ | ENVIRONMENT
    process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, pass_fds=[writing], text=True)
    os.close(writing)

    def call(function, folder, *flags, **arguments):
        request = {"function": function, "flags": ["--model-path", folder, *flags], **arguments}
        print(json.dumps(request, default=str), file=process.stdin, flush=True)
        reply = json.loads(replies.readline())
        assert "failure" not in reply, reply["failure"]
        if "refusal" in reply:
            raise InputError(reply["refusal"])
        return reply["result"]

    with process, os.fdopen(reading) as replies:
        yield call
