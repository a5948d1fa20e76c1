"""The experts as one of vLLM's modular kernels: a class that computes them, and one that moves the tokens."""

from typing import Any

from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.prepare_finalize.naive_dp_ep import MoEPrepareAndFinalizeNaiveDPEPModular
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from fp4_moe_kernels import Exchange
from fp4_moe_plugin.loading.served import ServedLayer
from fp4_moe_plugin.serving.vllm import expert_parallel
from fp4_moe_plugin.serving.vllm.host import HostCall
from fp4_moe_plugin.serving.vllm.lora import AdaptedExperts

Shape = tuple[int, ...]


class Fp4ModularExperts(AdaptedExperts, mk.FusedMoEExpertsModular):
    """`Fp4Experts` behind vLLM's interface. They hold their own weights, and quantize, weight and sum by themselves.

    An exchange runs in here too, since it may take several rounds where vLLM prepares and finalizes once.
    """

    def __init__(
        self, moe_config: Any, served: ServedLayer, exchange: Exchange | None, host_call: HostCall | None
    ) -> None:
        super().__init__(moe_config, FUSED_MOE_UNQUANTIZED_CONFIG)
        self.served = served
        self.exchange = exchange
        self.host_call = host_call

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
        """[tokens, hidden]: each token's weighted sum over this rank's experts, or over all that the exchange reaches.

        The arguments are those of `Fp4Experts.forward`.
        """
        experts = self.served.experts
        if self.host_call is not None:
            return self.host_call(experts, x, topk_weights, topk_ids)
        if self.batch_has_adapters():
            return self.forward_with_adapters(experts, x, topk_weights, topk_ids, expert_map)
        if self.exchange is None:
            return experts.forward(x, topk_weights, topk_ids, expert_map)
        return expert_parallel.run_exchange(self.exchange, experts, x, topk_weights, topk_ids)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        **_unused: Any,
    ) -> None:
        """`forward`, as `FusedMoEKernel` calls it: into a buffer that vLLM has allocated."""
        output.copy_(self.forward(hidden_states, topk_weights, topk_ids, expert_map))

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, int, int, int, int]:
        """(experts, tokens, intermediate, hidden, top_k). vLLM would read these from `w1`, which is empty here."""
        experts = self.served.experts
        return experts.num_experts, len(a1), experts.intermediate, experts.hidden, topk_ids.shape[1]

    def workspace_shapes(self, M: int, N: int, K: int, *_unused: Any) -> tuple[Shape, Shape, Shape]:
        """Two empty workspaces, and an output of M tokens by K."""
        return (0,), (0,), (M, K)

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def router_weight_application(self) -> mk.RouterWeightApplication:
        """Where router weights scale the input, `Fp4Experts` applies them, so the prepare step must not."""
        return mk.RouterWeightApplication.GEMM1

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    @staticmethod
    def _always(*_arguments: Any) -> bool:
        """vLLM asks these when it chooses among its own kernels. Ours are checked as they are built."""
        return True

    _supports_current_device = _always
    _supports_no_act_and_mul = _always
    _supports_quant_scheme = _always
    _supports_activation = _always
    _supports_parallel_config = _always


def gathers_tokens(moe_config: Any) -> bool:
    """Whether other ranks hold tokens for this rank's experts, which vLLM leaves to the kernel to fetch."""
    parallel = moe_config.moe_parallel_config
    return parallel.dp_size > 1 or parallel.is_sequence_parallel or parallel.use_all2all_kernels


def modular_kernel(
    moe_config: Any, served: ServedLayer, exchange: Exchange | None, host_call: HostCall | None
) -> mk.FusedMoEKernel:
    """Without an exchange, tokens that must travel take vLLM's all-gather and reduce-scatter."""
    if exchange is None and gathers_tokens(moe_config):
        prepare_finalize = MoEPrepareAndFinalizeNaiveDPEPModular(
            is_sequence_parallel=moe_config.is_sequence_parallel, num_dispatchers=get_ep_group().world_size
        )
    else:
        prepare_finalize = MoEPrepareAndFinalizeNoDPEPModular()
    return mk.FusedMoEKernel(prepare_finalize, Fp4ModularExperts(moe_config, served, exchange, host_call))


def run_kernel(kernel: mk.FusedMoEKernel, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """[tokens, hidden], for vLLM's `RoutedExperts` `layer`.

    `FusedMoEKernel.apply` always reserves a workspace and an output of its own, which cost memory and a copy. So it
    is called only where its prepare and finalize steps have something to do.
    """
    if isinstance(kernel.prepare_finalize, MoEPrepareAndFinalizeNoDPEPModular):
        return kernel.fused_experts.forward(x, topk_weights, topk_ids, layer.expert_map)
    return kernel.apply(
        hidden_states=x,
        w1=layer.w13_weight,
        w2=layer.w2_weight,
        topk_weights=topk_weights,
        topk_ids=topk_ids,
        activation=layer.activation,
        global_num_experts=layer.global_num_experts,
        expert_map=layer.expert_map,
        apply_router_weight_on_input=layer.apply_router_weight_on_input,
    )
