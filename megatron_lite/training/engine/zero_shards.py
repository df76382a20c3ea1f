"""Find each parameter inside DeepSpeed. This is the one file that knows how each ZeRO stage lays out its state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from megatron_lite.checkpoint import WEIGHT
from megatron_lite.model.parameters import ParameterSpec
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.training.engine.param_groups import ShardOptimizer
from megatron_lite.utils.errors import TrainingError


@dataclass(frozen=True)
class ZeroShard:
    """The flat run of one parameter's elements for which this rank keeps the master weights and optimizer state."""

    start: int
    """Where the run begins in this tensor- and expert-parallel rank's part of the parameter."""
    tensors: dict[str, Tensor]
    """Views of the weights and of each kind of optimizer state, and any running average."""
    gradient: Callable[[], Tensor] | None
    """Valid between the last backward pass and the step. None if the parameter is frozen."""
    is_replicated: bool
    """Whether every data- and context-parallel rank that holds the parameter has the same run."""

    def is_first_copy(self, spec: ParameterSpec, mesh: Mesh) -> bool:
        """Of the ranks in this pipeline stage that hold these elements, whether this is the first."""
        axes = ("tp", "edp", "ep", "cp") if self.is_replicated else ("tp",)
        return all(mesh.axes[axis].rank == 0 for axis in axes if spec.is_replicated_over(axis))


def unsharded(parameter: nn.Parameter, optimizer: ShardOptimizer | None) -> ZeroShard:
    """For a parameter that is its own master."""

    def gradient() -> Tensor:
        if parameter.grad is None:
            parameter.grad = parameter.new_zeros(parameter.shape)
        return parameter.grad.view(-1)

    state = optimizer.state_beside(parameter, parameter) if optimizer else {}
    tensors = {kind: tensor.detach().view(-1) for kind, tensor in {WEIGHT: parameter, **state}.items()}
    return ZeroShard(0, tensors, gradient if parameter.requires_grad else None, is_replicated=True)


def find_zero_shard(parameter: Any, zero: Any, optimizer: ShardOptimizer, dp_rank: int) -> ZeroShard | None:
    """`zero` is the engine's optimizer: DeepSpeed's wrapper, or at stage 0 `optimizer` itself."""
    if hasattr(parameter, "ds_id"):
        return _stage_3_shard(parameter, zero, optimizer, dp_rank)
    if zero is optimizer or not parameter.requires_grad:
        return unsharded(parameter, optimizer)
    if (mapping := parameter._hp_mapping) is None:
        return None
    group, place = mapping.param_group_index, mapping.hp_fragment_address
    master = optimizer.param_groups[group]["params"][0]

    def gradient() -> Tensor:
        if hasattr(zero, "fp32_groups_gradient_flat_partition"):  # bf16 with fp32 accumulation has its own wrapper
            return zero.fp32_groups_gradient_flat_partition[group].narrow(0, place.start, place.numel)
        if zero.cpu_offload:
            zero._wait_for_offload_copies()
            return master.grad.narrow(0, place.start, place.numel)
        return mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)

    views = _views(parameter, master, optimizer, place.start, place.numel)
    return ZeroShard(mapping.lp_fragment_address.start, views, gradient, is_replicated=False)


def _stage_3_shard(parameter: Any, zero: Any, optimizer: ShardOptimizer, dp_rank: int) -> ZeroShard | None:
    size = parameter.ds_tensor.ds_numel
    length = min(size, parameter.ds_numel - dp_rank * size)  # the last shards are padded
    if length <= 0:
        return None
    if not parameter.requires_grad:
        return ZeroShard(dp_rank * size, {WEIGHT: parameter.ds_tensor.data[:length]}, None, is_replicated=False)
    group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
    views = _views(parameter, zero.fp32_partitioned_groups_flat[group], optimizer, offset, length)

    def gradient() -> Tensor:
        return zero._get_fp32_grad_state_partition(parameter, release_swap_buffers=True)[0].view(-1)[:length]

    return ZeroShard(dp_rank * size, views, gradient, is_replicated=False)


def _views(parameter: Tensor, master: Tensor, optimizer: ShardOptimizer, start: int, length: int) -> dict[str, Tensor]:
    tensors = {WEIGHT: master, **optimizer.state_beside(parameter, master)}
    return {kind: tensor.detach().narrow(0, start, length) for kind, tensor in tensors.items()}


def refresh_working_weights(zero: Any, optimizer: ShardOptimizer) -> None:
    """Collective: bring the model's weights up to date with the masters."""
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    if isinstance(zero, DeepSpeedZeroOptimizer_Stage3):
        zero._partition_all_parameters()
        for group in range(len(zero.fp32_partitioned_groups_flat)):
            zero._reassign_or_swap_out_partitioned_parameters(group)
        if persistent := zero.persistent_parameters:
            persistent[0].all_gather(persistent)
    elif isinstance(zero, DeepSpeedZeroOptimizer | BF16_Optimizer):
        zero.update_lp_params()
    elif zero is not optimizer:  # at stage 0, the weights are their own masters
        raise TrainingError(
            f"DeepSpeed wraps the optimizer in a {type(zero).__name__}, through which loaded weights cannot be "
            "copied to the model. Install a version of DeepSpeed that megatron-lite's requirements allow"
        )
