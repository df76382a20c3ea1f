"""How the work is divided among ranks, and what is recomputed to save memory. None of it changes the result."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from megatron_lite.config.section import Count, KeyProblem, Positive, Section

_ENGINE_KEYS_SET_HERE = {
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "optimizer",
    "scheduler",
    "fp16",
    "bf16",
    "bfloat16",
    "amp",
    "torch_autocast",
    "data_types",
    "zero_optimization",
    "pipeline",
    "tensor_parallel",
}


class Offload(Section):
    device: Literal["none", "cpu"] = "none"
    """`cpu` keeps the master weights and the optimizer in host memory."""

    pin_memory: bool = False
    """Page-lock that memory, for faster copies."""


class ZeroOptions(Section):
    stage: Annotated[int, Field(ge=0, le=3)] = 0
    """What the replicas divide among themselves: 1 the optimizer's state, 2 also gradients, 3 also weights."""

    offload_optimizer: Offload = Offload()
    """Where the optimizer runs."""

    cpu_offload: bool = False
    """The older spelling of `offload_optimizer: {device: cpu}`."""

    load_from_fp32_weights: Literal[True] = True
    """A run always resumes from its fp32 weights."""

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
    def tuning(self) -> dict[str, Any]:
        """The keys that go to DeepSpeed as they are."""
        own = {"stage", "offload_optimizer", "cpu_offload", "load_from_fp32_weights"}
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

    deepspeed_extra_args: dict[str, Any] = Field(default_factory=dict)
    """More entries for DeepSpeed's own config, such as `comms_logger`."""

    @property
    def tensor_size(self) -> int:
        return max(1, self.model_parallel_size)

    @property
    def pipe_size(self) -> int:
        return max(1, self.pipe_parallel_size)

    @field_validator("deepspeed_extra_args")
    @classmethod
    def _check_no_rival(cls, extra: dict[str, Any]) -> dict[str, Any]:
        if rivals := sorted(_ENGINE_KEYS_SET_HERE & extra.keys()):
            raise ValueError(f"'{rivals[0]}' follows from the config's own keys; set it through those")
        return extra

    @model_validator(mode="after")
    def _check_recomputation(self) -> Self:
        if self.checkpoint_selectively and not self.checkpoint_activations:
            raise KeyProblem("it needs checkpoint_activations: true", "checkpoint_selectively")
        return self
