"""Operations with a plain reference and faster backends, and the one place that chooses between them."""

from megatron_lite.kernels.backend import Kernel
from megatron_lite.kernels.linear_cross_entropy.reference import LossResult, VocabularyShard
from megatron_lite.kernels.operations import OPERATIONS
from megatron_lite.kernels.selector import Choice, KernelSelector, SelfTestResult, usual_dtype

__all__ = [
    "OPERATIONS",
    "Choice",
    "Kernel",
    "KernelSelector",
    "LossResult",
    "SelfTestResult",
    "VocabularyShard",
    "usual_dtype",
]
