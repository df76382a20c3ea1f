"""The size of a model and of its steps, from the config alone."""

from typing import Any

from megatron_lite.config import NeoXArgs
from megatron_lite.data import load_tokenizer
from megatron_lite.errors import UserError
from megatron_lite.model import Build, LanguageModel
from megatron_lite.notices import notice
from megatron_lite.training.job import with_vocabulary

ASSUMED_VOCABULARY = 50_304


def make_plan(args: NeoXArgs, world_size: int | None = None) -> dict[str, Any]:
    world_size = world_size or args.launch.global_num_gpus or args.layout.tensor_size * args.layout.pipe_size
    args.check_layout(world_size)
    args = _with_some_vocabulary(args)
    return {
        "parameters": LanguageModel(Build(args.model)).parameter_count,
        "tokens_per_step": args.batch_sizes(world_size).tokens if args.batch.is_given else None,
        "world_size": world_size,
        "config": args.resolved(),
    }


def _with_some_vocabulary(args: NeoXArgs) -> NeoXArgs:
    if args.model.padded_vocab_size is not None:
        return args
    try:
        return with_vocabulary(args, load_tokenizer(args.tokenizer))
    except UserError:
        notice(f"no tokenizer can be read and padded_vocab_size is not set, so {ASSUMED_VOCABULARY:,} is assumed")
        return args.with_keys(padded_vocab_size=ASSUMED_VOCABULARY)
