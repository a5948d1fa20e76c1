"""The plugin inside vLLM. `internals.py`, `ports.py`, `startup.py` and `cpu/` use what vLLM does not publish."""


def register() -> None:
    """The `vllm.general_plugins` entry point. Every vLLM process calls it, with or without the flag."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from fp4_moe_plugin.serving.vllm.config import NAME, Fp4MoeConfig

    register_quantization_config(NAME)(Fp4MoeConfig)
