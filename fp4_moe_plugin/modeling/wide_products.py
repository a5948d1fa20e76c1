"""Fast matrix products for a 16-bit Transformers model on a CPU that has no instructions for its type."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fp4_moe_kernels.backends.cpu import dense

_PRODUCTS = {
    torch.matmul,
    torch.bmm,
    Tensor.matmul,
    Tensor.__matmul__,
    functional.scaled_dot_product_attention,
}


class WideProducts(TorchFunctionMode):
    """Within it, such products are done in FP32 and rounded once. PyTorch's own also sum in FP32, only slowly."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_product = function is functional.linear or function in _PRODUCTS
        is_slow = is_product and args and args[0].is_cpu and not dense.has_instructions_for(args[0].dtype)
        if not is_slow or "out" in kwargs:
            return function(*args, **kwargs)
        if function is functional.linear:
            return dense.linear(*args, **kwargs)
        dtype = args[0].dtype

        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

        return function(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()}).to(dtype)
