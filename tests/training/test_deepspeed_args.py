"""`deepspeed_extra_args`, held to the installed DeepSpeed."""

import logging
import re

import pytest
import torch

from megatron_lite.config import load_config
from megatron_lite.config.deepspeed_args import NO_EFFECT, OWN_KEYS, REFUSED, CommsLogger, PassedOn
from megatron_lite.training.engine.deepspeed_config import engine_config
from megatron_lite.training.engine.deepspeed_patches import import_deepspeed
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.inert_keys import take_inert_keys
from megatron_lite.utils.notices import notices_so_far
from tests.support import TINY, series, train_here


def config(extra, **keys):
    return load_config([], TINY | keys | {"deepspeed_extra_args": extra})


def given_to_deepspeed(args, dtype=torch.float32):
    return engine_config(args, dtype, args.batch_sizes(2), torch.device("cpu"))


def test_every_key_that_deepspeed_reads_has_one_outcome():
    read = set()

    class Watched(dict):
        def get(self, key, default=None):
            read.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            read.add(key)
            return super().__contains__(key)

        def keys(self):
            return self

    deepspeed = import_deepspeed("cpu")
    deepspeed.DeepSpeedConfig(Watched(train_batch_size=1))
    sorted_keys = [*PassedOn.model_fields, *OWN_KEYS, *NO_EFFECT, *REFUSED]
    assert len(sorted_keys) == len(set(sorted_keys))
    assert set(sorted_keys) - read == {"data_parallel_size", "sequence_parallel_size"}  # `initialize` reads these
    assert read <= set(sorted_keys)
    assert CommsLogger.model_fields.keys() == deepspeed.comm.config.CommsLoggerConfig.model_fields.keys()


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"gradient_allreduce_op": "sum"}, "'gradient_allreduce_op'.*changes the norm"),
        ({"managed_gradient_accumulation": False}, "'managed_gradient_accumulation'"),
        ({"deterministic_mode": True}, "'deterministic_mode'"),
        ({"progressive_layer_drop": {"enabled": True}}, "'progressive_layer_drop'"),
        ({"steps_per_print": 0}, "'steps_per_print'.*greater than 0"),
        ({"log_level": "loud"}, "'log_level'.*'info'"),
        ({"communication_data_type": "int8"}, "'communication_data_type'.*'fp32'"),
        ({"comms_logger": {"enable": True}}, "'comms_logger.enable'"),
        ({"gradient_clipping": 3}, "deepspeed_extra_args.gradient_clipping .* and gradient_clipping"),
    ],
    ids=str,
)
def test_what_would_change_the_result_or_crash_is_refused_on_reading(extra, words):
    with pytest.raises(ConfigError, match=words):
        config(extra)


def test_the_configs_own_keys_mean_the_same_in_either_place():
    args = config({"bfloat16": {"enabled": True}, "zero_optimization": {"stage": 2}}, communication_data_type="FP32")
    given = given_to_deepspeed(args, torch.bfloat16)
    assert args.precision.format == "bfloat16"
    assert (given["zero_optimization"]["stage"], given["communication_data_type"]) == (2, "fp32")


def test_gradients_are_not_sent_in_16_bits_in_silence():
    extra = {"communication_data_type": "bf16"}
    assert given_to_deepspeed(config(extra))["communication_data_type"] == "bf16"
    assert "rounds gradients" in notices_so_far()[-1]
    assert "communication_data_type" not in given_to_deepspeed(config(extra, precision="bf16"))  # a CPU's fp32
    assert list(take_inert_keys()) == ["deepspeed_extra_args.communication_data_type"]


def test_all_other_keys_leave_the_run_alone_and_work_or_are_named(tmp_path, monkeypatch):
    keys = {"attention_config": None, "train_iters": 2, "zero_optimization": {"stage": 1, "cpu_offload": True}}
    plain = train_here(tmp_path, "plain", **keys)
    unknown = {"ssh_port": 2222, "comms_loger": {"enabled": True}}
    off = {key: feature.off for key, feature in REFUSED.items()}
    extra = {key: {"enabled": True} for key in NO_EFFECT} | unknown | off | {"dump_state": True}

    logged, logger = [], logging.getLogger("DeepSpeed")
    monkeypatch.setattr(logger, "handlers", [logging.Handler()])
    logger.handlers[0].emit = lambda record: logged.append(record.getMessage())
    level = logger.level
    try:
        other = train_here(tmp_path, "other", **keys, deepspeed_extra_args=extra)
    finally:
        logger.setLevel(level)

    assert series(other, "train/grad_norm") == series(plain, "train/grad_norm")
    assert any("DeepSpeedEngine configuration" in line for line in logged)
    (said,) = (each for each in notices_so_far() if "deepspeed_extra_args" in each)
    assert [key for key in extra if re.search(rf"deepspeed_extra_args\.{key}[,:]", said)] == [*NO_EFFECT, *unknown]
    assert "did you mean 'comms_logger'" in said
