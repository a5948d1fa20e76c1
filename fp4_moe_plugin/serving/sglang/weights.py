"""How tensors get from SGLang's loaders to each `ServedLayer`, at start-up and in every kind of weight update.

All of those call the model's `load_weights` with (checkpoint name, tensor) pairs. The experts' are taken out of that
stream, since each model's own code knows only a few dialects, and skips other names in silence.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn

from fp4_moe_plugin.audit import Audit
from fp4_moe_plugin.checkpoint.dense import scale_block_of
from fp4_moe_plugin.checkpoint.dialects.base import layer_key
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, parse
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.collector import is_unquantized
from fp4_moe_plugin.loading.whole_model import FillWatch, LoadCheck
from fp4_moe_plugin.serving.cpu.decoding import decoded
from fp4_moe_plugin.serving.sglang.log import info_once
from fp4_moe_plugin.serving.sglang.method import Fp4MoeMethod, RoutedMethod
from fp4_moe_plugin.serving.sglang.takeover import Takeover

Weights = Iterable[tuple[str, Tensor]]


def join_model(model: Any, takeover: Takeover) -> None:
    """Call it once SGLang has constructed the model, and before it loads it."""
    methods = []
    for block in model.modules():
        for layer in block.children():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, RoutedMethod):
                method.join_block(block, is_cuda=not takeover.on_cpu)
            if isinstance(method, Fp4MoeMethod):
                methods.append(method)
    if not methods and get_parallel().pp_size == 1:  # or else the other stages may have them
        raise InputError(
            f"fp4_moe would serve no layer: SGLang's {type(model).__name__} keeps its experts on its own kernels, or "
            "none of them is FP4. Serve this model without --quantization fp4_moe."
        )
    model.load_weights = _Loader(model, methods, takeover).load_weights


class _Loader:
    def __init__(self, model: nn.Module, methods: list[Fp4MoeMethod], takeover: Takeover) -> None:
        self._model = model
        self._load_the_rest: Any = model.load_weights
        self._takeover = takeover
        self._contents = takeover.contents
        self._methods = {layer_key(method.served.collector.layout.name): method for method in methods}
        ours = {method.served.collector.layout.name for method in methods}
        self._other_layers = {layer.layout.name for layer in self._contents.layers} - ours
        if len(self._methods) < len(ours):
            raise InputError("This model has several MoE layers of one number, which fp4_moe serves only in vLLM.")
        self._is_first_load = True

    def load_weights(self, weights: Weights, *arguments: Any, **options: Any) -> Any:
        checkpoint = self._contents.checkpoint
        if checkpoint is None or not self._is_first_load:
            return self._load_the_rest(self._the_rest(weights), *arguments, **options)
        self._is_first_load = False
        check = LoadCheck(str(checkpoint.folder), self._takeover.overrides.config)
        for line in check.before_load():
            info_once(f"did not check {line}.")
        watch = FillWatch(self._model, exempt=())
        with check.explaining_errors(engine="SGLang"):
            result = self._load_the_rest(self._the_rest(check.follow(weights)), *arguments, **options)
        # SGLang's models do not report what they load, and a matrix may rightly equal its first values.
        check.refuse_unfilled([name for name in watch.unfilled(reported=()) if "scale" in name])
        check.refuse_non_finite(self._model, exempt=())
        return result

    def _the_rest(self, weights: Weights) -> Weights:
        """What the model's own code is to load."""
        if not self._takeover.on_cpu:
            return self._divert(weights)
        return decoded(self._divert(weights), scale_block_of(self._contents.quantization), info_once)

    def _divert(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            parsed = parse(name)
            is_ours = parsed is not None and parsed.layer not in self._other_layers
            if parsed and is_ours and (method := self._methods.get(layer_key(parsed.layer))):
                method.served.receive_stored(name, parsed, tensor, self._stacking(method, name, parsed, tensor))
            else:
                yield name, tensor

    def _stacking(self, method: Fp4MoeMethod, label: str, name: ExpertName, tensor: Tensor) -> Stacking:
        """A tensor that holds several matrices must be laid out as the checkpoint's are, in an update too."""
        if name.expert is not None and name.projection != "gate_up":
            return Stacking()
        stored = method.stored
        is_like_stored = stored is not None and name.matrix in stored.matrices
        if stored is None or not is_like_stored or (stored.is_packed and is_unquantized(name.suffix, tensor)):
            raise InputError(
                f"The order of the rows in {label} cannot be told, since the checkpoint has no such tensor. "
                "Send a tensor for each projection of each expert."
            )
        return self._stackings[stored.layout.name]

    @cached_property
    def _stackings(self) -> dict[str, Stacking]:
        assert self._contents.checkpoint is not None
        return {layer.layout.name: layer.stacking for layer in Audit(self._contents.checkpoint).layers}
