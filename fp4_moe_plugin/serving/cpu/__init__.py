"""An opt-in platform that runs the CUDA build of vLLM on a machine with no GPU, for trying and testing.

The scheduler, loaders and model runner are vLLM's own; the runner's Triton kernels are interpreted.
"""

import os

SWITCH = "FP4_MOE_CPU"

ENVIRONMENT = {
    SWITCH: "1",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # when it is empty, vLLM keeps Triton although no driver is active
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # its presence alone lets data-parallel ranks share a NUMA node
}


def platform() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    return f"{__name__}.torch_platform.TorchPlatform" if os.environ.get(SWITCH) == "1" else None
