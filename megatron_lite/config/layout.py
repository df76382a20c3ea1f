"""How the work is divided among ranks, and what is recomputed to save memory. None of it changes the result."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from megatron_lite.config import deepspeed_args
from megatron_lite.config.section import Count, KeyProblem, Positive, Section


class Offload(Section):
    device: Literal["none", "cpu"] = "none"
    """`cpu` keeps it in host memory."""

    pin_memory: bool = False
    """Page-lock that memory, for faster copies."""

    @field_validator("device", mode="before")
    @classmethod
    def _refuse_nvme(cls, device: Any) -> Any:
        if str(device).lower() == "nvme":
            raise ValueError("offloading to NVMe is not supported; `cpu` gives the same result, in host memory")
        return device


class ZeroOptions(Section):
    stage: Annotated[int, Field(ge=0, le=3)] = 0
    """What the replicas divide among themselves: 1 the optimizer's state, 2 also gradients, 3 also weights."""

    offload_optimizer: Offload = Offload()
    """Where the master weights and the optimizer are kept, and where it runs."""

    offload_param: Offload = Offload()
    """At stage 3, where a rank's shard of the weights is kept between uses. It takes the same keys."""

    cpu_offload: bool = False
    """The older spelling of `offload_optimizer: {device: cpu}`."""

    load_from_fp32_weights: bool = True
    """A hint: a run always resumes from its fp32 weights, and a fine-tune makes them from what it loads."""

    allgather_partitions: bool | None = None
    """Passed on to DeepSpeed, like the keys below. They tune communication."""

    allgather_bucket_size: Positive | None = None
    reduce_bucket_size: Positive | None = None
    reduce_scatter: bool | None = None
    overlap_comm: bool | None = None
    contiguous_gradients: bool | None = None
    sub_group_size: Positive | None = None
    stage3_prefetch_bucket_size: Count | None = None
    stage3_param_persistence_threshold: Count | None = None
    stage3_max_live_parameters: Count | None = None
    stage3_max_reuse_distance: Count | None = None

    @property
    def offloads(self) -> bool:
        return self.cpu_offload or self.offload_optimizer.device == "cpu"

    @property
    def offloads_parameters(self) -> bool:
        return self.stage == 3 and self.offload_param.device == "cpu"

    @property
    def tuning(self) -> dict[str, Any]:
        """The keys that go to DeepSpeed as they are."""
        own = {"stage", "offload_optimizer", "offload_param", "cpu_offload", "load_from_fp32_weights"}
        return self.model_dump(exclude=own, exclude_none=True)

    @model_validator(mode="after")
    def _check_offload(self) -> Self:
        if self.offloads and self.stage == 0:
            raise ValueError("offloading the optimizer needs stage 1, 2 or 3")
        return self


class LayoutConfig(Section):
    model_parallel_size: Count = 1
    """Tensor parallelism: the ranks that share each layer."""

    pipe_parallel_size: Count = 0
    """Pipeline parallelism: the number of stages. 0 and 1 both mean none."""

    sequence_parallel: bool = False
    """With tensor parallelism, also divide the residual stream and the norms' work by tokens."""

    zero_optimization: ZeroOptions = ZeroOptions()
    """DeepSpeed ZeRO, over the replicas."""

    checkpoint_activations: bool = False
    """Keep only each block's input, and recompute the rest during the backward pass."""

    checkpoint_num_layers: Positive = 1
    """How many blocks are recomputed as one."""

    checkpoint_selectively: bool = False
    """With `checkpoint_activations`, keep the results of matrix products and attention, and recompute the rest."""

    partition_activations: bool = False
    """With `checkpoint_activations`, each tensor-parallel rank keeps only its share of those inputs."""

    deepspeed_extra_args: Annotated[dict[str, Any], AfterValidator(deepspeed_args.check)] = Field(default_factory=dict)
    """More entries for DeepSpeed's own config, such as `comms_logger`. Each is passed on, or named in a notice as
    having no effect, or refused."""

    @property
    def tensor_size(self) -> int:
        return max(1, self.model_parallel_size)

    @property
    def pipe_size(self) -> int:
        return max(1, self.pipe_parallel_size)

    @model_validator(mode="after")
    def _check_recomputation(self) -> Self:
        if self.checkpoint_selectively and not self.checkpoint_activations:
            raise KeyProblem("it needs checkpoint_activations: true", "checkpoint_selectively")
        return self
