"""One layer's experts in a server of any engine: loaded once, and then perhaps updated in place, many times."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fp4_moe_kernels import Fp4Experts
from fp4_moe_plugin.checkpoint.config import SUFFIXES, Declaration
from fp4_moe_plugin.checkpoint.dialects.base import Role
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.builder import LayerSettings, build_layer
from fp4_moe_plugin.loading.collector import Collector, is_unquantized
from fp4_moe_plugin.loading.options import Options, needs_input_scales
from fp4_moe_plugin.loading.share import Share


class ServedLayer:
    """An engine hands each tensor to `receive` or `receive_stored`, then calls `start`, and serves `experts`.

    Tensors that come later are a weight update, which the engine ends with `finish_update`.

    on_unquantized_update: called when an update brings 16-bit weights to a layer that was loaded in four bits.
    """

    def __init__(
        self,
        layout: LayerLayout,
        declaration: Declaration,
        share: Share,
        device: torch.device,
        options: Options,
        on_unquantized_update: Callable[[], None] | None = None,
    ) -> None:
        self._declaration = declaration
        self._options = options
        self._on_unquantized_update = on_unquantized_update
        self.collector = Collector(layout, declaration, device, share)
        self._experts: Fp4Experts | None = None
        self._settings: LayerSettings  # `start` sets this and the next
        self._tensors_per_update: int
        self._failure: str | None = None  # of the last update

    @property
    def has_started(self) -> bool:
        return self._experts is not None

    @property
    def experts(self) -> Fp4Experts:
        """The same object after every update. It is withheld after one that failed, until one succeeds."""
        assert self._experts is not None, "the layer has not started"
        if self._failure is not None:
            raise RuntimeError(f"A weight update failed halfway, so answers would be wrong: {self._failure}")
        return self._experts

    def receive(self, projection: str, expert: int, suffix: str, tensor: Tensor) -> bool:
        """As `Collector.add`: a tensor of one projection of one expert. False if it is another rank's."""
        if not self._admit(suffix, tensor):
            return True
        is_local = self.collector.add(projection, expert, suffix, tensor)
        self._finish_update_if_whole()
        return is_local

    def receive_stored(self, label: str, name: ExpertName, tensor: Tensor, stacking: Stacking) -> None:
        """As `Collector.add_stored`: a tensor as the checkpoint holds it."""
        if self._admit(name.suffix, tensor):
            self.collector.add_stored(label, name, tensor, stacking)
            self._finish_update_if_whole()

    def _admit(self, suffix: str, tensor: Tensor) -> bool:
        """Whether to collect this tensor. An update in 16 bits is to be quantized to the running format."""
        if self._experts is None or suffix not in SUFFIXES:
            return True
        if is_unquantized(suffix, tensor) and not self.collector.quantize_to:
            self.collector.quantize_to = self._experts.weight_format
            if self._on_unquantized_update is not None:
                self._on_unquantized_update()
        if SUFFIXES[suffix].role is Role.INPUT:  # a needless one that came late would look like the next update
            return needs_input_scales(self._experts.activations)
        return True

    def start(self, settings: LayerSettings, load_format: str) -> str:
        """Build the experts, and describe them for the log. `load_format` is the engine's --load-format."""
        is_empty = len(self.collector) == 0
        if is_empty and load_format != "dummy":
            raise InputError(
                f"No tensor of {self.collector.layout.name} was loaded, with --load-format {load_format}. "
                "fp4_moe needs the checkpoint's own safetensors: run fp4-moe check on it."
            )
        built = build_layer(self._take_collector(), self._options, settings, dummy=is_empty)
        experts = built.experts
        self._experts = experts
        self._tensors_per_update = built.num_tensors
        self._settings = settings
        dialect = self._declaration.dialect
        source = dialect.name if dialect else "quantized at load"
        return (
            f"weights {experts.weight_format} ({source}), activations {experts.activations} ({built.reason}), "
            f"kernel {experts.kernel}"
        )

    def _finish_update_if_whole(self) -> None:
        """An update takes effect layer by layer, so that it never holds a second copy of the model."""
        if self._experts is None or len(self.collector) < self._tensors_per_update:
            return
        if not self.collector.problems(static=needs_input_scales(self._experts.activations)):
            self.finish_update()

    def finish_update(self) -> None:
        """Put the tensors that have come into effect, if any are still waiting."""
        assert self._experts is not None, "the layer has not started"
        collector = self._take_collector()
        if len(collector) == 0:
            return
        try:
            self._replace_weights(self._experts, collector)
        except InputError as error:  # other layers may have their new weights already
            self._failure = str(error)
            raise
        self._failure = None

    def _replace_weights(self, running: Fp4Experts, collector: Collector) -> None:
        options = replace(self._options, activations=running.activations)
        new = build_layer(collector, options, self._settings).experts
        if repr(new) != repr(running) or new.state_dict().keys() != running.state_dict().keys():
            raise InputError(
                f"The new weights of {collector.layout.name} ({new.extra_repr()}) differ in format or biases from the "
                f"running ones ({running.extra_repr()}). Restart the server to change those."
            )
        running.load_state_dict(new.state_dict())  # in place, since CUDA graphs hold the addresses

    def _take_collector(self) -> Collector:
        """An empty one takes its place, so that the next update, or a retry, starts afresh."""
        taken = self.collector
        self.collector = Collector(taken.layout, self._declaration, taken.device, taken.share)
        return taken
