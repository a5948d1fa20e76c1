"""vLLM's CPU worker and communicator, with PyTorch in place of the compiled operations."""

from vllm.v1.worker.cpu_worker import CPUWorker  # first, since it replaces torch.cuda's streams

# isort: split

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import utils as layer_utils
from vllm.platforms import PlatformEnum
from vllm.v1.sample.ops import topk_topp_sampler as sampler

from fp4_moe_kernels.backends.cpu import dense
from fp4_moe_plugin.serving.cpu.paged_attention import compile_attention
from fp4_moe_plugin.serving.vllm.cpu import balancing, bookkeeping, experts, sampling


def replace_compiled_operations() -> None:
    setattr(torch.ops._C, "init_cpu_memory_env", lambda nodes: None)  # noqa: B010
    setattr(torch.Event, "elapsed_time", lambda self, end: 0.0)  # noqa: B010  # EPLB times itself
    layer_utils.check_cpu_sgl_kernel = lambda *args: False  # true on hosts with AMX
    sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch
    linear.register_linear_kernel(linear.EmulationNvFp4LinearKernel, PlatformEnum.CPU, "nvfp4")
    _cpu_ops.causal_conv1d_weight_pack = lambda weight: weight
    layer_utils.cpu_unquantized_gemm = lambda layer, x, weight, bias=None: dense.linear(x, weight, bias)
    balancing.install()
    bookkeeping.install()
    experts.install()
    sampling.install()


class Worker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        replace_compiled_operations()
        super().__init__(*args, **kwargs)

    def compile_or_warm_up_model(self) -> Any:
        """One token through the compiled kernels, so that no request waits for them to compile."""
        row = torch.zeros(1, 16, dtype=torch.bfloat16)
        dense.linear(row, row)
        compile_attention()
        return super().compile_or_warm_up_model()


class Communicator(CpuCommunicator):
    """Adds the two ragged collectives that data-parallel MoE layers need."""

    def all_gatherv(self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None) -> Any:
        """Every rank's rows, in rank order. `sizes` has each rank's number of rows; by default they are equal."""
        if not isinstance(input_, Tensor):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        sizes = sizes or [len(input_)] * self.world_size
        raw = input_.contiguous().unsqueeze(-1).view(torch.uint8)  # gloo lacks some types
        gathered = raw.new_empty(sum(sizes), *raw.shape[1:])
        copies = torch.cat([raw] * self.world_size)
        dist.all_to_all_single(
            gathered,
            copies,
            output_split_sizes=sizes,
            input_split_sizes=[len(raw)] * self.world_size,
            group=self.device_group,
        )
        return gathered.view(input_.dtype).squeeze(-1)

    def reduce_scatterv(self, input_: Tensor, dim: int = 0, sizes: list[int] | None = None) -> Tensor:
        """This rank's rows of the sum over all ranks, with `sizes` as in `all_gatherv`."""
        total = self.all_reduce(input_.clone())
        return total.split(sizes or len(total) // self.world_size)[self.rank_in_group]
