"""How much an error in each layer would move a model's predictions, for all layers from one backward pass.

For a small error `e` in a layer's output, the KL divergence is about `(g . e)^2 / 2`, where `g` is the gradient of the
log-probability of tokens drawn from the model's own predictions. That is the Fisher information. It leaves out that an
error may change a later router's choice, so it ranks layers better than it predicts the whole.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp4_moe_kernels import Activation
from fp4_moe_plugin.checkpoint.dense import DenseExperts, Expert, declared_scale_block
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.conventions import activation_of
from fp4_moe_plugin.errors import CheckpointError
from fp4_moe_plugin.modeling.dense_moe import Fetch, dense_moe, expert_rows, visits_of
from fp4_moe_plugin.modeling.hf_model import head_of
from fp4_moe_plugin.modeling.streaming import StreamedModel

SAMPLE_TOKENS = 4096  # enough to rank a model's layers


@dataclass(frozen=True)
class ExpertsTrace:
    """One MoE layer on the way back. x, y, gradient: [tokens, hidden]. topk_weights, topk_ids: [tokens, top_k]."""

    layer: StoredLayer
    fetch: Fetch
    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    y: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class LinearTrace:
    """One linear layer on the way back.

    name: of its matrix in the checkpoint. weight: [outputs, inputs]. x: [tokens, inputs]. gradient: [tokens, outputs].
    """

    name: str
    weight: Tensor
    x: Tensor
    gradient: Tensor

    def kl_with(self, weight: Tensor) -> float:
        """The sum over the tokens of the KL divergence that this other weight would cause."""
        change = (weight.float() - self.weight.float()).to(self.x.dtype)
        return kl_of(self.x @ change.T, self.gradient).sum().item()


def kl_of(error: Tensor, gradient: Tensor) -> Tensor:
    """FP32 [tokens]: the KL divergence that each token's error causes. Both arguments are [tokens, outputs]."""
    return (error.float() * gradient.float()).sum(1).square() / 2


def even_sample(windows: Tensor) -> Tensor:
    """Some of the ids [windows, tokens]: about `SAMPLE_TOKENS`, in whole windows."""
    count = min(len(windows), max(1, SAMPLE_TOKENS // windows.shape[1]))
    return windows[torch.linspace(0, len(windows) - 1, count).long()]


def trace_gradients(
    streamed: StreamedModel,
    windows: Tensor,
    on_experts: Callable[[ExpertsTrace], None],
    on_linear: Callable[[LinearTrace], None] | None = None,
    reader_of: Callable[[StoredLayer], Fetch | None] = lambda _layer: None,
) -> None:
    """Runs the ids `windows`, [windows, tokens], through the model and back, and reports each layer, the last first.

    reader_of: may give the function that reads one of a layer's experts, which are otherwise read as stored.
    """
    head = head_of(streamed.model)
    for slot, layer in streamed.slots:
        fetch = reader_of(layer) or DenseExperts(layer, declared_scale_block(streamed.checkpoint)).read
        slot.experts = functools.partial(_traced_experts, layer, fetch, on_experts)
    if on_linear is not None:
        for name, module in streamed.model.named_modules():
            stored_name = streamed.stored_names.get(f"{name}.weight")
            if isinstance(module, nn.Linear) and stored_name and module is not head:
                module.register_forward_hook(functools.partial(_trace_linear, stored_name, on_linear))
    embeddings = streamed.decoder.get_input_embeddings()
    embeddings.register_forward_hook(lambda _module, _inputs, output: output.detach().requires_grad_().clone())
    streamed.bring_in(head)

    windows = windows.to(streamed.device)
    with torch.enable_grad(), tempfile.TemporaryDirectory() as folder:
        with _saving_to(Path(folder)):
            output = streamed.decoder(input_ids=windows, use_cache=False)
        output.last_hidden_state.backward(_last_gradient(streamed, windows, output))


def _last_gradient(streamed: StreamedModel, windows: Tensor, output: Any) -> Tensor:
    """The gradient at the decoder's output. Only one window's logits exist at a time."""
    generator = torch.Generator().manual_seed(0)
    gradients = []
    for window, hidden in zip(windows.split(1), output.last_hidden_state.detach().split(1), strict=True):
        # With its decoder's answer given, the model only applies its head, and any scale or cap of the logits.
        answer = type(output)(last_hidden_state=hidden.requires_grad_())
        streamed.decoder.forward = lambda *_arguments, answer=answer, **_options: answer
        scores = streamed.model(input_ids=window, use_cache=False).logits[0].float().log_softmax(1)
        del streamed.decoder.forward
        if scores.isnan().any():
            raise CheckpointError(f"The model in {streamed.checkpoint.folder} gives NaN. Run fp4-moe check on it.")
        shares = scores.detach().exp().cumsum_(1)
        draws = torch.rand(len(shares), 1, generator=generator).to(shares.device) * shares[:, -1:]
        gradients += torch.autograd.grad(scores.gather(1, torch.searchsorted(shares, draws)).sum(), hidden)
    return torch.cat(gradients)


@contextmanager
def _saving_to(folder: Path) -> Iterator[None]:
    """What the backward pass will need, which is each layer's input, waits in files."""
    paths: list[Path] = []

    def save(tensor: Tensor) -> Path:
        paths.append(folder / str(len(paths)))
        torch.save(tensor.detach(), paths[-1])
        return paths[-1]

    with torch.autograd.graph.saved_tensors_hooks(save, functools.partial(torch.load, weights_only=True)):
        yield


def _traced_experts(
    layer: StoredLayer, fetch: Fetch, report: Callable[[ExpertsTrace], None], x: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    y = _Experts.apply(fetch, activation_of(layer), x, weights, ids)
    return _Tap.apply(lambda *tensors: report(ExpertsTrace(layer, fetch, *tensors)), y, x, weights, ids, y)


def _trace_linear(name: str, report: Callable[[LinearTrace], None], module: Any, inputs: Any, y: Any) -> Any:
    def observe(weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        report(LinearTrace(name, weight, x.flatten(0, -2), gradient.flatten(0, -2)))

    is_router = not isinstance(y, Tensor)  # some are linear layers that also choose the experts
    return y if is_router else _Tap.apply(observe, y, module.weight, inputs[0])


class _Tap(torch.autograd.Function):
    """Passes `y` on. On the way back it calls `observe(*others, gradient)`."""

    @staticmethod
    def forward(context: Any, observe: Callable[..., None], y: Tensor, *others: Tensor) -> Tensor:
        context.observe = observe
        context.save_for_backward(*others)
        return y.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        others = [tensor.detach() for tensor in context.saved_tensors]
        context.observe(*others, gradient)
        return None, gradient, *[None] * len(others)


class _Experts(torch.autograd.Function):
    """`dense_moe`, which reads each expert again on the way back instead of keeping them all."""

    @staticmethod
    def forward(context: Any, fetch: Fetch, activation: Activation, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        context.fetch = fetch
        context.activation = activation
        context.save_for_backward(x, weights, ids)
        return dense_moe(fetch, activation, x, weights, ids)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, ids = (tensor.detach() for tensor in context.saved_tensors)
        of_x = torch.zeros_like(x, dtype=torch.float32)
        of_weights = torch.zeros_like(weights)
        for index in ids[ids >= 0].unique().tolist():
            expert: Expert = context.fetch(index).to(x.device, x.dtype)
            with torch.enable_grad():
                for tokens, shares in visits_of(index, weights.requires_grad_(), ids):
                    rows = x.index_select(0, tokens).requires_grad_()
                    y = expert_rows(rows, expert, context.activation) * shares
                    of_y = gradient.index_select(0, tokens).float()
                    of_rows, of_shares = torch.autograd.grad(y, (rows, weights), of_y, retain_graph=True)
                    of_x.index_add_(0, tokens, of_rows.float())
                    of_weights += of_shares
        return None, None, of_x.to(x.dtype), of_weights, None
