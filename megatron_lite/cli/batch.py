"""Print the global batch of one training step, as a JSON list of token rows."""

import argparse
import json
from itertools import groupby
from operator import itemgetter
from typing import Any

from megatron_lite.cli.options import add_config_arguments, config_from, positive_integer, world_size
from megatron_lite.utils.notices import notice

_TRAINED = "⟦{}⟧"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--step", type=positive_integer, required=True, metavar="N", help="the first step is 1")
    parser.add_argument(
        "--text", action="store_true", help="decode each row; in data with labels, mark what is trained on"
    )
    parser.add_argument(
        "--details", action="store_true", help="give each row's source, and which tokens are trained on"
    )
    parser.add_argument(
        "--world-size", type=world_size, metavar="N", help="the job's ranks, if its batch size depends on them"
    )


def run(arguments: argparse.Namespace) -> None:
    args = config_from(arguments)

    from megatron_lite.planning.refusal import require_room_for_batch
    from megatron_lite.training.lookup import batch_of_step

    samples = args.batch.global_batch or (
        (args.batch.train_micro_batch_size_per_gpu or 1) * (args.batch.gradient_accumulation_steps or 1)
    )
    require_room_for_batch(args, max([samples, *(size for _, size in args.batch.batch_size_schedule)]))
    batch = batch_of_step(args, arguments.step, arguments.world_size)
    if arguments.text and (largest := max(map(max, batch.tokens))) >= batch.tokenizer.vocab_size:
        notice(
            f"the batch has ids up to {largest:,}, and the tokenizer only {batch.tokenizer.vocab_size:,}, so the text "
            "leaves some out. Name the tokenizer that made the data"
        )
    key, show = ("text", batch.tokenizer.decode) if arguments.text else ("tokens", list)

    def in_detail(row: int) -> dict[str, Any]:
        runs = groupby(zip(batch.is_trained[row], batch.tokens[row], strict=True), key=itemgetter(0))
        spans = [{"trained": is_trained, key: show([token for _, token in run])} for is_trained, run in runs]
        return {"sample": batch.samples[row], "source": batch.sources[row], "spans": spans}

    def whole(row: int) -> Any:
        if not (arguments.text and batch.has_labels[row]):
            return show(batch.tokens[row])
        spans = in_detail(row)["spans"]
        return "".join(_TRAINED.format(span["text"]) if span["trained"] else span["text"] for span in spans)

    rows = map(in_detail if arguments.details else whole, range(len(batch.tokens)))
    print(json.dumps(list(rows), ensure_ascii=False))
