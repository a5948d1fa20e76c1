"""An opt-in platform that runs the CUDA build of SGLang on a machine with no GPU, for trying and testing."""

import os

from fp4_moe_plugin.serving.cpu import SWITCH, is_switched_on

ENVIRONMENT = {
    SWITCH: "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # free RAM moves between the ranks' readings of it
}

# Without these, SGLang listens on other interfaces and probes an outside address.
LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def platform() -> str | None:
    """The `sglang.srt.platforms` entry point. The processes that SGLang then starts inherit its settings."""
    if not is_switched_on():
        return None
    os.environ.update(LOOPBACK | ENVIRONMENT | dict(os.environ))
    return f"{__name__}.torch_platform.TorchPlatform"
