"""The programs of docs/recipes.md, on the CPU platform, with a tiny model in the place of theirs."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fp4_moe_plugin.serving.vllm import cpu
from support.server import LOOPBACK

pytestmark = [pytest.mark.server, pytest.mark.slow]
PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
GENERATE, TRAIN, RELOAD = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())
PRINT_SCORES = """
import json
prompt = list(range(3, 23))
(scored,) = llm.generate({"prompt_token_ids": prompt}, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0))
print("\\nscores", json.dumps([scored.prompt_logprobs[i][prompt[i]].logprob for i in range(1, len(prompt))]))
"""


def run(recipe, model, folder, then=""):
    """The log-probabilities that the recipe's `llm` gives a fixed prompt once it has ended, and its output."""
    ending = 'if __name__ == "__main__":' + textwrap.indent(PRINT_SCORES + then, "    ")
    script = folder / "recipe.py"
    script.write_text(recipe.replace("Qwen/Qwen3-30B-A3B", str(model)) + ending)
    environment = {name: value for name, value in os.environ.items() if name not in cpu.ENVIRONMENT}
    environment |= LOOPBACK | {cpu.SWITCH: "1"}
    result = subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output[-6000:]
    return json.loads(re.search("(?m)^scores (.*)", result.stdout)[1]), output


def test_generating(source, tmp_path):
    _, output = run(GENERATE, source, tmp_path, then='print("\\ntokens", len(answer.outputs[0].token_ids))')
    assert "weights nvfp4 (quantized at load), activations fp8 (as asked)" in output
    assert re.search("(?m)^tokens [1-9]", output)


def test_both_kinds_of_update_give_what_a_fresh_start_does(source, tmp_path):
    trained = tmp_path / "checkpoints" / "step-100"
    save = f"policy.save_pretrained({str(trained)!r})\nllm.get_tokenizer().save_pretrained({str(trained)!r})"
    after_training, _ = run(TRAIN, source, tmp_path, then=save)
    after_reload, _ = run(RELOAD, source, tmp_path)
    start_only = RELOAD[: RELOAD.index("    llm.collective_rpc")]
    fresh, _ = run(start_only, trained, tmp_path)
    untrained, _ = run(start_only, source, tmp_path)
    assert after_training == pytest.approx(fresh, abs=1e-4)
    assert after_reload == pytest.approx(fresh, abs=1e-4)
    assert untrained != pytest.approx(fresh, abs=0.02)
