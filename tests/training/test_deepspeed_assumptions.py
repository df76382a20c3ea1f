"""What `training/engine/` assumes of DeepSpeed beyond its documentation. After an upgrade, run this first.

Each assumption is tried on a toy model, without our engine, so that a failure names the one that broke.
"""

import ast
import inspect
import json
import re
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from megatron_lite.parallel.mesh import Mesh
from megatron_lite.training.engine.deepspeed_patches import import_deepspeed
from megatron_lite.training.engine.runners import MeshView
from megatron_lite.training.engine.zero_shards import refresh_working_weights
from megatron_lite.utils.errors import TrainingError
from tests.support import ROOT, on_ranks

PACKAGE = ROOT / "megatron_lite"
ENGINE = PACKAGE / "training/engine"
LAUNCHER = PACKAGE / "launch/start/runners.py"  # it uses the public runners of pdsh and Open MPI
ASSUMPTIONS = {}
WEIGHT = torch.arange(15.0).view(3, 5)  # two ranks cannot share it equally
GRADIENT = torch.arange(5.0).repeat(3)


def assumes(names):
    def note(check):
        ASSUMPTIONS[check.__name__] = check, names.split()
        return check

    return note


def after_backward(stage, zero=None, **config):
    layer = nn.Linear(5, 3, bias=False)
    layer.weight.data.copy_(WEIGHT)
    config |= {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 64, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    inner, mpu = torch.optim.SGD(layer.parameters(), lr=0.0), MeshView(Mesh("cpu", {"pp": 1, "tp": 1}))
    engine = import_deepspeed("cpu").initialize(model=layer, optimizer=inner, mpu=mpu, config=config)[0]
    engine.backward(engine(torch.arange(5.0, dtype=layer.weight.dtype)[None]).sum())
    return SimpleNamespace(engine=engine, zero=engine.optimizer, inner=inner, weight=layer.weight)


def own_run(toy):
    """Where this rank's elements lie in the parameter, and in the master."""
    mapping = toy.weight._hp_mapping
    runs = mapping.lp_fragment_address, mapping.hp_fragment_address
    return [slice(run.start, run.start + run.numel) for run in runs]


@assumes("_hp_mapping lp_fragment_address hp_fragment_address param_group_index")
def zero_1_and_2_keep_one_flat_master_for_each_group():
    for toy in map(after_backward, (1, 2)):
        (master,) = toy.inner.param_groups[toy.weight._hp_mapping.param_group_index]["params"]
        in_weight, in_master = own_run(toy)
        assert torch.equal(master[in_master], WEIGHT.flatten()[in_weight])


@assumes("get_lp_grad_fragment _index_in_param_group")
def zero_1_and_2_hand_out_the_averaged_gradient_itself_before_the_step():
    for toy in map(after_backward, (1, 2)):
        first, second = (toy.weight._hp_mapping.get_lp_grad_fragment(toy.weight._index_in_param_group) for _ in "12")
        assert torch.equal(first.view(-1), GRADIENT[own_run(toy)[0]]) and first.data_ptr() == second.data_ptr()


@assumes("cpu_offload _wait_for_offload_copies")
def an_offloaded_gradient_is_that_of_the_master():
    toy = after_backward(2, {"offload_optimizer": {"device": "cpu"}})
    toy.zero._wait_for_offload_copies()
    in_weight, in_master = own_run(toy)
    assert toy.zero.cpu_offload
    assert torch.equal(toy.inner.param_groups[0]["params"][0].grad[in_master], GRADIENT[in_weight])


@assumes("BF16_Optimizer fp32_groups_gradient_flat_partition")
def bf16_with_fp32_accumulation_has_its_own_wrapper():
    toy = after_backward(1, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    in_weight, in_master = own_run(toy)
    assert type(toy.zero).__name__ == "BF16_Optimizer"
    assert torch.equal(toy.zero.fp32_groups_gradient_flat_partition[0][in_master], GRADIENT[in_weight])


@assumes("DeepSpeedZeroOptimizer update_lp_params")
def changed_masters_reach_the_model_at_a_step_or_on_request():
    toy = after_backward(1)
    for factor, copy in ((2, toy.engine.step), (4, toy.zero.update_lp_params)):
        toy.inner.param_groups[0]["params"][0].data.mul_(2)
        copy()
        assert type(toy.zero).__name__ == "DeepSpeedZeroOptimizer" and torch.equal(toy.weight, factor * WEIGHT)


@assumes("ds_id ds_tensor ds_numel grad_position get_param_id fp32_partitioned_groups_flat")
def zero_3_gives_each_rank_an_equal_padded_run_of_each_parameter():
    toy, rank = after_backward(3), dist.get_rank()
    assert hasattr(toy.weight, "ds_id") and (toy.weight.ds_numel, toy.weight.ds_tensor.ds_numel) == (15, 8)
    group, offset, _ = toy.zero.grad_position[toy.zero.get_param_id(toy.weight)]
    master = toy.zero.fp32_partitioned_groups_flat[group][offset:]
    assert torch.equal(master[: 8 - rank], WEIGHT.flatten()[8 * rank :][:8])


@assumes("_get_fp32_grad_state_partition")
def zero_3_hands_out_the_averaged_gradient_itself_before_the_step():
    toy, rank = after_backward(3), dist.get_rank()
    first, second = (toy.zero._get_fp32_grad_state_partition(toy.weight, release_swap_buffers=True)[0] for _ in "12")
    assert torch.equal(first.view(-1)[: 8 - rank], GRADIENT[8 * rank :][:8]) and first.data_ptr() == second.data_ptr()


@assumes("_partition_all_parameters _reassign_or_swap_out_partitioned_parameters persistent_parameters")
def zero_3_copies_changed_masters_to_the_model_on_request():
    toy = after_backward(3)
    toy.engine.step()
    toy.zero.fp32_partitioned_groups_flat[0].data.mul_(2)
    toy.zero._partition_all_parameters()
    toy.zero._reassign_or_swap_out_partitioned_parameters(0)
    toy.weight.all_gather(toy.zero.persistent_parameters)
    assert torch.equal(toy.weight, 2 * WEIGHT)


@assumes("enable_backward_allreduce")
def stage_0_does_not_wrap_the_optimizer():
    toy = after_backward(0)
    assert toy.zero is toy.inner and toy.engine.enable_backward_allreduce


@assumes("__compatible_ops__ TorchBackend is_fp16_supported supported_dtypes")
def the_patches_are_heeded():
    from deepspeed.comm.torch import build_shm_op

    deepspeed = import_deepspeed("cpu")
    assert "__compatible_ops__" in inspect.getsource(build_shm_op)
    assert "cdb.new_group(ranks)" in inspect.getsource(deepspeed.comm.new_group)
    assert after_backward(1, fp16={"enabled": True, "loss_scale": 1.0}).weight.dtype == torch.float16


@assumes("")
def the_runners_write_the_words_that_the_launcher_replaces():
    from deepspeed.launcher.multinode_runner import OpenMPIRunner, PDSHRunner

    pdsh, mpirun = (inspect.getsource(each.get_cmd) for each in (PDSHRunner, OpenMPIRunner))
    assert "cd {os.path.abspath('.')};" in pdsh and "--node_rank=%n" in pdsh and "-hostfile" in mpirun


@assumes("_train_schedule _exec_optimizer_step")
def a_pipeline_leaves_the_step_to_us_once_it_is_out_of_the_schedule():  # last, since it leaves global state
    from deepspeed.runtime.pipe.schedule import OptimizerStep

    deepspeed = import_deepspeed("cpu")
    module = deepspeed.PipelineModule([nn.Linear(5, 5), nn.Linear(5, 5)], 2, loss_fn=lambda y, _: y.sum())
    weight, config = next(module.parameters()), {"train_micro_batch_size_per_gpu": 1}
    engine = deepspeed.initialize(model=module, optimizer=torch.optim.SGD(module.parameters()), config=config)[0]
    schedule, before = engine._train_schedule(), weight.clone()
    steps = [[each for each in step if not isinstance(each, OptimizerStep)] for step in schedule]
    schedule.steps, engine._train_schedule = lambda: iter(steps), lambda: schedule
    engine.train_batch(iter([(torch.ones(1, 5), None)]))
    assert torch.equal(weight, before)
    engine._exec_optimizer_step()
    assert not torch.equal(weight, before)


def try_each(folder):
    failures = {}
    for name, (check, _) in ASSUMPTIONS.items():
        try:
            check()
        except Exception:
            failures[name] = traceback.format_exc()
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(failures))


@pytest.mark.slow
def test_every_assumption_holds(tmp_path):
    on_ranks(2, f"{__name__}:try_each", tmp_path)
    failures = {name: why for rank in "01" for name, why in json.loads((tmp_path / f"{rank}.json").read_text()).items()}
    if failures:
        pytest.fail("\n".join(f"No longer true: {name.replace('_', ' ')}\n{why}" for name, why in failures.items()))


def nodes_of(path, *kinds):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def test_every_private_name_in_the_engine_has_an_assumption():
    attributes = [node for path in ENGINE.glob("*.py") for node in nodes_of(path, ast.Attribute)]
    theirs = {node.attr for node in attributes if ast.unparse(node.value) not in ("self", "super()", "torch")}
    private = {name for name in theirs if name.startswith(("_", "ds_"))} - {"_parameters", "__name__"}
    assert "_hp_mapping" in private and private <= {name for _, names in ASSUMPTIONS.values() for name in names}


def test_nothing_else_reaches_into_deepspeed():
    assumed = {name for _, names in ASSUMPTIONS.values() for name in names} - {"cpu_offload"}  # also a config key
    for path in (path for path in PACKAGE.rglob("*.py") if ENGINE not in path.parents):
        imports = re.findall(r"^ *((?:from|import) [\w.]+.*)$", text := path.read_text(), re.MULTILINE)
        found = {each for each in imports if each.split()[1].split(".")[0] == "deepspeed" or "import_deepspeed" in each}
        assert found == ({"from deepspeed.launcher import multinode_runner"} if path == LAUNCHER else set()), path
        assert not set(re.findall(r"\.(\w+)", text)) & (assumed | {"_zero", "_runner"}), path


def test_weights_are_not_loaded_in_vain_behind_an_unknown_wrapper():
    import_deepspeed("cpu")
    with pytest.raises(TrainingError, match="wraps the optimizer in a SimpleNamespace"):
        refresh_working_weights(SimpleNamespace(), optimizer=None)
