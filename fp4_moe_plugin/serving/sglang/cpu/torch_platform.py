"""SGLang's CPU platform, less its compiled extension, which the CUDA build lacks."""

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities

ATTENTION = "torch_native"  # `attention.py` takes over this name, since under others SGLang runs Triton kernels


class TorchPlatform(CpuSRTPlatform):
    _enum = PlatformEnum.OOT  # as `CPU`, SGLang would import that extension
    capabilities = PlatformCapabilities()  # no Triton and no graphs

    def get_default_attention_backend(self) -> str:
        return ATTENTION
