"""The folder that a conversion writes. It appears only when the conversion has succeeded."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from megatron_lite.checkpoint import WEIGHT, Description, NamedShard, write_checkpoint
from megatron_lite.checkpoint.model import Weights
from megatron_lite.checkpoint.reader import TOKENIZER_FOLDER, Checkpoint
from megatron_lite.checkpoint.requirements import plugin_state
from megatron_lite.checkpoint.writer import FILE_BYTES
from megatron_lite.config.checkpoint_config import CONFIG_FILE, MARKER, Marker
from megatron_lite.config.model import ModelConfig
from megatron_lite.data import Tokenizer
from megatron_lite.model import Build, LanguageModel
from megatron_lite.parallel.sharding import Shard
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notice

_KERNEL_KEYS = (
    "mamba_selective_scan_fusion",
    "mamba_causal_conv_fusion",
    "mamba_inner_func_fusion",
)  # the user's choice


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a scratch folder, which becomes `out` if the block ends without error."""
    out = out.resolve()
    scratch = (out if out.is_dir() else out.parent) / f".{out.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if out.exists() and not (out.is_dir() and all(each.suffix == ".partial" for each in out.iterdir())):
            raise CheckpointError(f"{out} exists already, and is left as it is. Name a new or empty folder")
        scratch.mkdir(parents=True)
        yield scratch
        if scratch.parent == out:  # it may be a mount point, or somebody's working directory
            for entry in scratch.iterdir():
                entry.rename(out / entry.name)
        else:
            scratch.rename(out)
    except OSError as error:
        raise CheckpointError(f"{out} was not written ({error}). Make room, or name another folder") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_base_model(
    scratch: Path,
    out: Path,
    config: ModelConfig,
    keys: Mapping[str, Any],
    weights: Weights,
    tokenizer: Tokenizer | None,
    prepend_bos: bool | None = None,
    state: Mapping[str, Any] | None = None,
    file_bytes: int = FILE_BYTES,
) -> Checkpoint:
    """Write weights without a run into `scratch`, with a config.yml that will be right once it has become `out`.

    `keys` are the model's keys as a person would write them.
    """

    def shards() -> Iterator[NamedShard]:
        model = LanguageModel(Build(config))
        for name in model.plain_buffers():
            with suppress(KeyError):
                values = weights(name)
                yield NamedShard(name, WEIGHT, tuple(values.shape), Shard((0,) * values.dim(), values))
        for name, spec in model.specs.items():
            shape = spec.sharding.shape
            yield NamedShard(name, WEIGHT, shape, Shard((0,) * len(shape), weights(name)))

    stored = config.model_dump(mode="json") | ({} if prepend_bos is None else {"prepend_bos": prepend_bos})
    description = Description(stored, {}, tokenizer, {**plugin_state(), **(state or {})})
    checkpoint = Checkpoint.open(write_checkpoint(scratch, 0, shards(), description, file_bytes))

    given = {key: value for key, value in keys.items() if value != config.default_of(key) and key not in _KERNEL_KEYS}
    given |= checkpoint.manifest.tokenizer or {}
    if "vocab_file" in given:
        given["vocab_file"] = os.fspath(out.resolve() / checkpoint.path.name / TOKENIZER_FOLDER / given["vocab_file"])
        given[MARKER] = Marker(tokenizer=f"{checkpoint.path.name}/{TOKENIZER_FOLDER}").model_dump(exclude_none=True)
    advice = (
        "# The model and its tokenizer. To train on, merge this with a config that has `load` and `finetune: true`.\n"
    )
    lines = (
        yaml.safe_dump({key: value}, default_flow_style=True, width=1000).strip()[1:-1] for key, value in given.items()
    )
    (scratch / CONFIG_FILE).write_text(advice + "".join(f"{line}\n" for line in lines), encoding="utf-8")
    return checkpoint


def check_tokenizer(tokenizer: Tokenizer | None, config: ModelConfig, source: object) -> None:
    if tokenizer is None:
        notice(f"no tokenizer was found for {source}. To generate or evaluate, import it again with --tokenizer")
    elif tokenizer.vocab_size > config.vocab_size:
        raise CheckpointError(
            f"the tokenizer has {tokenizer.vocab_size:,} ids, and the model in {source} only {config.vocab_size:,}. "
            "Name the one that it was trained with, as --tokenizer"
        )
