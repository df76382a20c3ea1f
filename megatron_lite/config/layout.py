"""The kinds of parallelism, ZeRO and activation checkpointing. None of it changes the result."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from megatron_lite.config import deepspeed_args
from megatron_lite.config.conditions import OnlyIf, never
from megatron_lite.config.section import Count, KeyProblem, Positive, Section

_SHARDS = OnlyIf(lambda keys: keys.stage > 0 or keys.format != "fp32", "fp32 training at ZeRO stage 0 shards nothing")
_STAGE_3 = OnlyIf(lambda keys: keys.stage == 3, "the ZeRO stage is below 3")
_TENSOR_PARALLEL = OnlyIf(lambda keys: keys.tensor_size > 1, "there is no tensor parallelism")
_CHECKPOINTS = OnlyIf(lambda keys: keys.checkpoint_activations, "checkpoint_activations is off")
_OUTSIDE_COMPILED_CODE = OnlyIf(
    lambda keys: not (keys.compile and keys.checkpoint_selectively),
    "with compile and checkpoint_selectively, each layer keeps its whole input",
)
_WHOLE_INPUTS = OnlyIf(lambda keys: not keys.sequence_parallel, "sequence_parallel has sharded the inputs already")


class Offload(Section):
    device: Literal["none", "cpu"] = "none"
    """`cpu` keeps it in host memory."""

    pin_memory: Annotated[
        bool,
        OnlyIf(
            lambda keys: keys.device == "cpu" or (keys.cpu_offload and keys.section is keys.offload_optimizer),
            "it is not offloaded",
        ),
    ] = False
    """Page-lock that memory, for faster copies."""

    @field_validator("device", mode="before")
    @classmethod
    def _refuse_nvme(cls, device: Any) -> Any:
        if str(device).lower() == "nvme":
            raise ValueError("offloading to NVMe is not supported; `cpu` gives the same result, in host memory")
        return device


class ZeroOptions(Section):
    stage: Annotated[int, Field(ge=0, le=3)] = 0
    """What is sharded across the data-parallel ranks: 1 the optimizer state, 2 also gradients, 3 also weights."""

    offload_optimizer: Offload = Offload()
    """Where the master weights and the optimizer are kept, and where it runs."""

    offload_param: Annotated[
        Offload, OnlyIf(lambda keys: keys.stage == 3 or keys.offload_param.device == "none", _STAGE_3.otherwise)
    ] = Offload()
    """At stage 3, where a rank's shard of the weights is kept between uses. It takes the same keys."""

    cpu_offload: bool = False
    """The older spelling of `offload_optimizer: {device: cpu}`."""

    load_from_fp32_weights: bool = True
    """A hint: a run always resumes from its fp32 weights, and a fine-tune makes them from what it loads."""

    allgather_partitions: Annotated[bool | None, never("DeepSpeed gathers each shard in one collective")] = None
    """Passed on to DeepSpeed, like the keys below. They tune communication."""

    allgather_bucket_size: Annotated[Positive | None, never("DeepSpeed gathers each shard in one collective")] = None
    reduce_bucket_size: Annotated[Positive | None, _SHARDS] = None
    reduce_scatter: Annotated[bool | None, _SHARDS] = None
    overlap_comm: bool | None = None
    contiguous_gradients: Annotated[bool | None, _SHARDS] = None
    sub_group_size: Annotated[Positive | None, _STAGE_3] = None
    stage3_prefetch_bucket_size: Annotated[Count | None, _STAGE_3] = None
    stage3_param_persistence_threshold: Annotated[Count | None, _STAGE_3] = None
    stage3_max_live_parameters: Annotated[Count | None, _STAGE_3] = None
    stage3_max_reuse_distance: Annotated[Count | None, _STAGE_3] = None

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
    """The tensor-parallel size: the number of ranks across which each layer is sharded."""

    pipe_parallel_size: Count = 0
    """The pipeline-parallel size: the number of stages. 0 and 1 both mean none."""

    context_parallel_size: Count = 1
    """The number of ranks that share each sequence. Each holds that fraction of the activations, and ZeRO shards
    across them as it does across the data-parallel ranks."""

    expert_parallel_size: Count = 1
    """The number of data-parallel ranks that divide each layer's experts among them. It must divide the data-parallel
    size, and adds no ranks of its own."""

    sequence_parallel: Annotated[bool, _TENSOR_PARALLEL] = False
    """With tensor parallelism, also shard the residual stream and the norms along the sequence."""

    zero_optimization: ZeroOptions = ZeroOptions()
    """DeepSpeed ZeRO, across the data-parallel ranks."""

    checkpoint_activations: bool = False
    """Activation checkpointing: keep only each layer's input, and recompute the rest in the backward pass."""

    checkpoint_num_layers: Annotated[Positive, _CHECKPOINTS, _OUTSIDE_COMPILED_CODE] = 1
    """The number of layers in each activation checkpoint."""

    checkpoint_selectively: bool = False
    """With `checkpoint_activations`, keep the results of matmuls and core attention, and recompute the rest."""

    partition_activations: Annotated[bool, _CHECKPOINTS, _TENSOR_PARALLEL, _WHOLE_INPUTS, _OUTSIDE_COMPILED_CODE] = (
        False
    )
    """With `checkpoint_activations`, each tensor-parallel rank keeps only its shard of the checkpointed inputs."""

    deepspeed_extra_args: Annotated[dict[str, Any], AfterValidator(deepspeed_args.check)] = Field(default_factory=dict)
    """More entries for DeepSpeed's own config, such as `comms_logger`. Each is passed on, or named in a notice as
    having no effect, or refused."""

    @property
    def tensor_size(self) -> int:
        return max(1, self.model_parallel_size)

    @property
    def pipe_size(self) -> int:
        return max(1, self.pipe_parallel_size)

    @property
    def context_size(self) -> int:
        return max(1, self.context_parallel_size)

    @property
    def expert_size(self) -> int:
        return max(1, self.expert_parallel_size)

    @property
    def ranks_per_sample(self) -> int:
        return self.tensor_size * self.pipe_size * self.context_size

    @property
    def fewest_ranks(self) -> int:
        return self.ranks_per_sample * self.expert_size

    def data_size(self, world_size: int) -> int:
        """The data-parallel size."""
        return max(1, world_size // self.ranks_per_sample)

    @model_validator(mode="after")
    def _check_activation_checkpointing(self) -> Self:
        if self.checkpoint_selectively and not self.checkpoint_activations:
            raise KeyProblem("it needs checkpoint_activations: true", "checkpoint_selectively")
        return self
