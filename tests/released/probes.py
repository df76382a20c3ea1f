"""What is measured of a release. `record.py` runs this with the release's code, and the tests with today's."""

import argparse
import json
import re
from pathlib import Path
from unittest import mock

import torch

import megatron_lite as ml
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli import main
from megatron_lite.cli.deepy import main as deepy_main
from tests.support import TINY, metric_lines, series, train_here

RELEASE = Path(__file__).parent / "b3719cf"
SAVED_STEP = 2

# The example of the architecture page leaves its imports to the reader. These are the ones that it needed.
EXAMPLE_IMPORTS = """
from torch import Tensor, nn
from megatron_lite.model import Build, Context
from megatron_lite.model.linear import ColumnLinear, RowLinear, matrix_flops
from megatron_lite.model.norms import Norm
"""


def stored(name):
    return json.loads((RELEASE / name).read_text())


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (RELEASE / page).read_text(), re.DOTALL)


def register_example_blocks():
    names = {}
    exec(EXAMPLE_IMPORTS + code_blocks("architecture.md")[0], names)
    exec(code_blocks("python-api.md")[1].partition("ml.register_block_type")[0], names)
    ml.register_block_type("squared_relu", names["SquaredReluBlock"])
    ml.register_block_type("gated_shift", names["GatedShift"])


def train(keys):
    """Train in the current folder with these keys alone. Returns the log folder."""
    return train_here(".", **dict.fromkeys(TINY) | keys)


def curve(log_dir):
    return {name: series(log_dir, name) for name in ("train/lm_loss", "train/grad_norm", "train/learning_rate")}


def metric_names(log_dir):
    return sorted({name for line in metric_lines(log_dir) for name in line})


def summary(tensor):
    """The norm, and a sum that depends on the order of the elements."""
    values = tensor.detach().double().flatten()
    return [values.norm().item(), (values * torch.arange(len(values), dtype=torch.float64).cos()).sum().item()]


def stored_weights(folder):
    """The shape, the stored kinds (the weight, the optimizer's moments) and the summary of each parameter."""
    checkpoint = Checkpoint.open(folder)
    weights = {name: checkpoint.read(name) for name in checkpoint.shapes}
    return {
        name: {"shape": list(weight.shape), "kinds": sorted(checkpoint.kinds_of(name)), "values": summary(weight)}
        for name, weight in weights.items()
    }


def loaded_model(folder):
    model = ml.load_model(folder)
    return {"names": sorted(model.state_dict()), "logits": summary(model(torch.tensor([list(b"12 times")])))}


def flags_of(program):
    """Each option of a verb or of deepy.py, with the number of values that it takes and its choices."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        try:
            deepy_main(["--help"]) if program == "deepy.py" else main([program, "--help"])
        except SystemExit:
            parser = print_help.call_args.args[0]
    return {
        flag: {"nargs": action.nargs, "choices": sorted(action.choices or ())}
        for action in parser._actions
        for flag in action.option_strings
    }
