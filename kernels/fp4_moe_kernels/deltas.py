"""What a caller needs in order to adapt the experts, as LoRA does, without changing their weights."""

from typing import NamedTuple

from torch import Tensor


class Deltas(NamedTuple):
    """Two contiguous tensors of the tokens' type, with a row for each pair of a token and one of its choices.

    gate_up: [tokens, top_k, 2 * intermediate], added to the gate's sums and then up's, before the activation.
        For experts with no gate it is [tokens, top_k, intermediate].
    activated: [tokens, top_k, intermediate], which the layer fills with the activation's results, before they are
        quantized. A delta for the down projection is computed from these, and added to the layer's output.

    A pair with no expert on this rank may hold anything in either.
    """

    gate_up: Tensor
    activated: Tensor

    def of_tokens(self, tokens: Tensor | slice) -> "Deltas":
        return Deltas(self.gate_up[tokens], self.activated[tokens])
