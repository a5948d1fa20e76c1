"""An opt-in platform that runs the CUDA build of vLLM on a machine with no GPU, for trying and testing.

The scheduler, loaders and model runner are vLLM's own. The runner's Triton kernels that run in every step have
stand-ins here; the others run in Triton's interpreter.
"""

import os

from fp4_moe_plugin.serving.cpu import SWITCH, is_switched_on

ENVIRONMENT = {
    SWITCH: "1",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # when it is empty, vLLM keeps Triton although no driver is active
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_MLA_DISABLE": "1",  # latent attention then runs as ordinary attention
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # its presence alone lets data-parallel ranks share a NUMA node
}


# Without these, vLLM listens on other interfaces and contacts outside addresses.
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}


def platform() -> str | None:
    """The `vllm.platform_plugins` entry point. The processes that vLLM then starts inherit its settings."""
    if not is_switched_on():
        return None
    os.environ.update(LOOPBACK | ENVIRONMENT | dict(os.environ))
    return f"{__name__}.torch_platform.TorchPlatform"
