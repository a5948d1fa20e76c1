"""The backward pass that runs from a model's files, against Transformers' own."""

import pytest
import torch

from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.modeling import dense_moe, gradients, streaming
from support import oracle
from support.families import FAMILIES, make_family

CPU = torch.device("cpu")
WINDOWS = torch.randint(3, 256, (2, 24), generator=torch.Generator().manual_seed(0))


def traces_of(folder):
    experts, linears = [], []
    streamed = streaming.StreamedModel(Checkpoint(folder), CPU)
    gradients.trace_gradients(streamed, WINDOWS, experts.append, linears.append)
    return experts, linears


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layer_gets_the_gradient_that_autograd_gives_it(tmp_path, monkeypatch, family):
    model = make_family(tmp_path, family).float()
    last = torch.randn(2, 24, 128, generator=torch.Generator().manual_seed(1))
    draw = gradients._last_gradient
    monkeypatch.setattr(gradients, "_last_gradient", lambda *arguments: 0 * draw(*arguments) + last)
    monkeypatch.setattr(streaming, "fast_type", lambda _device: torch.float32)
    monkeypatch.setattr(dense_moe, "_ROUND_ROWS", 4)  # so that visits are filled up and cut into parts
    monkeypatch.setattr(dense_moe, "_ROWS_AT_ONCE", 8)
    experts, linears = traces_of(tmp_path)

    outputs = {}
    for name, module in model.named_modules():
        if name.endswith((".experts", ".o_proj")):
            module.register_forward_hook(lambda _module, _inputs, y, name=name: outputs.update({name: y}))
    model.get_input_embeddings().requires_grad_()
    hidden = model.model(input_ids=WINDOWS, use_cache=False).last_hidden_state
    wanted = dict(zip(outputs, torch.autograd.grad(hidden, list(outputs.values()), last), strict=True))

    of_attention = [trace.gradient for trace in reversed(linears) if ".o_proj" in trace.name]
    for got, name in zip(of_attention, [name for name in wanted if name.endswith("o_proj")], strict=True):
        assert oracle.row_errors(got, wanted[name].flatten(0, 1)).median() < 0.01
    for trace, name in zip(reversed(experts), [name for name in wanted if name.endswith("experts")], strict=True):
        if family != "llama4_text":  # whose experts get a copy of each token
            assert oracle.row_errors(trace.gradient, wanted[name]).median() < 0.01
            assert oracle.row_errors(trace.y, outputs[name].detach()).median() < 0.01
