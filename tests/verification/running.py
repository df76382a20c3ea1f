"""Run `verify` on several configs in one set of ranks, or through the real command with a planted fault."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_lite.config import load_config
from megatron_lite.verification.isolation import isolated
from megatron_lite.verification.run import verify
from tests.support import ROOT, on_ranks, write_config
from tests.verification import faults

HYBRID = {
    "num_layers": 4,
    "attention_config": ["mamba", "global", "mamba2", "mamba2"],
    "mamba2_head_size": 8,
    "mamba2_state_size": 8,
    "mamba2_groups": 2,
    "mamba2_chunk_size": 8,
    "train_batch_size": 4,
    "optimizer": {"type": "Adam", "params": {"lr": 3e-3}},
}


def verify_each(cases):
    for config, names, steps in cases:
        with pytest.MonkeyPatch.context() as patch:
            for fault in names.split():
                getattr(faults, fault)(patch)
            _, report = verify(isolated(load_config(config)), torch.device("cpu"), steps, as_json=True)
        if dist.get_rank() == 0:
            Path(config).with_suffix(".json").write_text(report)


def reports(ranks, folder, cases):
    """`cases` maps names to keys on top of HYBRID, among which `fault` and `steps` may be."""
    jobs = []
    for name, keys in cases.items():
        keys = HYBRID | {"save": folder / f"{name}-saved"} | keys
        fault, steps = keys.pop("fault", ""), keys.pop("steps", 2)
        jobs.append((write_config(folder, name, **keys), fault, steps))
    on_ranks(ranks, f"{__name__}:verify_each", jobs)
    return {name: json.loads((folder / f"{name}.json").read_text()) for name in cases}


def planted(folder, fault):
    """The environment in which each rank has the fault from its start."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if {'RANK', 'SLURM_STEP_ID'} & set(os.environ) and 'launch.standalone' not in str(sys.orig_argv):\n"
        "    import pytest\n"
        "    from tests.verification import faults\n"
        f"    faults.{fault}(pytest.MonkeyPatch())\n"
    )
    return {"PYTHONPATH": f"{folder}:{ROOT}"}
