"""The quantization config behind `--quantization fp4_moe`.

It imports little, since vLLM loads it without the flag too.
"""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import QuantizationConfig

NAME = "fp4_moe"


class Fp4MoeConfig(QuantizationConfig):
    """Stands in until vLLM shows it the model. Then `take_over` gives the routed experts to the plugin.

    quantization: the `quantization_config` of the model's config.json, or None for an unquantized checkpoint.
    """

    def __init__(self, quantization: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.quantization = quantization

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Fp4MoeConfig":
        return cls(config)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        from fp4_moe_plugin.serving.vllm.takeover import take_over

        take_over(self, model_name, hf_config, revision)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """The layers of an unquantized checkpoint that are not routed experts."""
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
