"""vLLM's CPU platform, less its compiled extension, which the CUDA build lacks."""

from typing import Any

from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform

logger = init_logger("vllm.fp4_moe")
_KV_CACHE_BYTES = 2**30


def _keep_the_cache_wide(vllm_config: Any) -> None:
    """Checkpoints with FP8 attention often declare an FP8 KV cache too, which the attention here cannot read."""
    cache = vllm_config.cache_config
    will_be_narrow = cache.cache_dtype == "auto" and getattr(vllm_config.quant_config, "kv_cache_scheme", None)
    if (will_be_narrow or cache.cache_dtype.startswith(("fp8", "nvfp4"))) and vllm_config.model_config is not None:
        logger.info_once("fp4_moe: on a CPU, the KV cache stays in 16 bits.")
        cache.cache_dtype = str(vllm_config.model_config.dtype).removeprefix("torch.")


class TorchPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def supports_eplb(cls) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        return f"{__package__}.attention.TorchAttention"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.worker.Communicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.punica.PunicaWrapperTorch"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode  # that module asks for the platform as it is imported

        super().apply_config_platform_defaults(vllm_config)
        vllm_config.compilation_config.mode = CompilationMode.NONE
        if (model := vllm_config.model_config) is not None:
            model.enforce_eager = True
            if model.original_max_model_len is None:
                model.original_max_model_len = -1  # as long as the KV cache allows

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        cache = vllm_config.cache_config
        executor = parallel.distributed_executor_backend
        parallel.worker_cls = f"{__package__}.worker.Worker"
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.compilation_config.custom_ops = ["none"]  # every layer in plain PyTorch
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or _KV_CACHE_BYTES  # not most of the RAM
        _keep_the_cache_wide(vllm_config)
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor  # one rank needs no worker process
