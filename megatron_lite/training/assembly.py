"""Build this rank's part of the model, in one fixed order: split, compile, hand to DeepSpeed."""

import torch

from megatron_lite.config import NeoXArgs
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.kernels import KernelSelector
from megatron_lite.kernels.matmul import set_tf32
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.model.float8 import check_float8_can_run, use_float8
from megatron_lite.model.recompute_activations import recompute_activations
from megatron_lite.model.stages import balance_stages
from megatron_lite.monitoring.timers import Timers
from megatron_lite.parallel.expert import ExpertParallel
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.parallel.tensor import TensorParallel
from megatron_lite.training.compiling import compile_layers
from megatron_lite.training.engine.deepspeed_config import obstacle_to_overlap
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.objectives.preference import COMPILED_LENGTHS
from megatron_lite.utils.inert_keys import add_inert_keys
from megatron_lite.utils.notices import notice

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bfloat16": torch.bfloat16}


def working_dtype(args: NeoXArgs, device: torch.device) -> torch.dtype:
    precision = args.precision
    if device.type == "cpu" and precision.format != "fp32" and not precision.force_precision:
        notice(f"{precision.format} is slow on a CPU, so training is in fp32. Set force_precision: true to keep it")
        return torch.float32
    return DTYPES[precision.format]


def assemble(args: NeoXArgs, sizes: BatchSizes, device: torch.device, timers: Timers) -> tuple[Engine, KernelSelector]:
    """Collective. The weights have no values yet: `Engine.load` sets them."""
    layout, dtype = args.layout, working_dtype(args, device)
    axes = {"pp": layout.pipe_size, "ep": layout.expert_size, "cp": layout.context_size, "tp": layout.tensor_size}
    mesh = Mesh(device.type, axes)
    set_tf32(args.precision.allow_tf32)
    kernels = KernelSelector(
        device, dtype, args.loss.document_masking, args.kernels.kernel_backends, args.kernels.compile
    )
    tp = TensorParallel(mesh.tp, layout.sequence_parallel and mesh.tp.size > 1)
    whole = LanguageModel(Build(args.model))
    stages = balance_stages(whole, sizes.seq_length, mesh.pp.size)

    build = Build(args.model, kernels, args.kernels, layout, tp, ep=ExpertParallel(mesh.ep))
    model = LanguageModel(build, stages[mesh.pp.rank])
    adapt(model, args.adaptation)
    if args.precision.float8_recipe:
        _switch_to_float8(model, args, sizes, device, dtype)
    if device.type == "cpu":
        recompute_activations(model, args.kernels)
    if mesh.dp_cp.size * mesh.tp.size > 1 and (plain := whole.plain_buffers()):
        notice(
            f"if training changes a buffer from register_buffer, such as {next(iter(plain))}, each rank changes its "
            "own, and only the first one's is saved. One from declare_buffer is the same in every layout"
        )
    if args.kernels.compile:
        curriculum = args.batch.curriculum_learning
        lengths = COMPILED_LENGTHS if args.loss.examples else 1 + (curriculum.length_count if curriculum else 0)
        compile_layers(model, lengths)
    if layout.zero_optimization.overlap_comm and (why := obstacle_to_overlap(args, dtype, sizes.dp_size, device)):
        add_inert_keys({"zero_optimization.overlap_comm": why})
    return Engine(args, model, mesh, sizes, device, dtype, timers), kernels


def _switch_to_float8(
    model: LanguageModel, args: NeoXArgs, sizes: BatchSizes, device: torch.device, dtype: torch.dtype
) -> None:
    whole = adapt(LanguageModel(Build(args.model)), args.adaptation)
    sharers = args.layout.context_size * (model.tp.size if model.tp.sequence_parallel else 1)
    with args.explaining():
        check_float8_can_run(args.precision, device, dtype, sizes.micro * sizes.seq_length / sharers)
        use_float8(model, whole, args.precision)
    if not args.kernels.compile:
        notice("float8 without compile is slower than bfloat16, since its casts are not fused. Set compile: true")
