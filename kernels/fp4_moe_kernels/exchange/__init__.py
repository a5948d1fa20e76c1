"""Dispatch and combine between ranks, on `torch.distributed`."""

from fp4_moe_kernels.exchange.exchange import Exchange
from fp4_moe_kernels.exchange.received import Received

__all__ = ["Exchange", "Received"]
