"""Find the samples of any step, past or future, without training."""

from typing import NamedTuple

import numpy as np

from megatron_lite.checkpoint import peek_start
from megatron_lite.config import NeoXArgs
from megatron_lite.config.limits import check_run_length
from megatron_lite.data import SampleStream, Tokenizer, load_tokenizer, open_corpus
from megatron_lite.data.preferences.sequences import read_example
from megatron_lite.data.targets import mask_targets, truncated
from megatron_lite.training.job import budget_of, training_stream, with_vocabulary
from megatron_lite.training.resume import stored_state
from megatron_lite.training.state import ReadingOrder
from megatron_lite.utils.errors import ConfigError, UserError

ANY_TOKEN = 2**31  # rows are shown as they are, since this is how one looks for a bad id


class StepBatch(NamedTuple):
    tokens: list[list[int]]
    tokenizer: Tokenizer
    samples: list[int]
    """For each row. The two rows of a pair, which are as long as its sequences, have one number."""
    sources: list[str]
    is_trained: list[list[bool]]
    """For each token: whether it is a target that counts. A row's first never is."""
    has_labels: list[bool]


def batch_of_step(args: NeoXArgs, step: int, world_size: int | None) -> StepBatch:
    if not args.run.budget_keys:
        raise ConfigError("The sample order depends on the length of the run. Set train_iters.")
    tokenizer = load_tokenizer(args.tokenizer, demo=args.data.is_demo)
    if args.run.chinchilla_multiple:
        args = with_vocabulary(args, tokenizer)
    start = peek_start(args.checkpoint)
    if start and (stored := start.checkpoint.load_tokenizer()):
        tokenizer.settings = tokenizer.settings.over(stored.settings)  # the run inherits its chat template
    state = stored_state(start.checkpoint) if start and not start.weights_only else None

    sizes = args.batch_sizes(world_size or args.launch.global_num_gpus or (state.world_size if state else 1))
    order = state.order if state else ReadingOrder.from_the_start(sizes, args.batch)
    if state:
        order.continue_with(state.step + 1, sizes, args.batch)

    corpus = open_corpus(
        args.data,
        tokenizer,
        seq_length=sizes.seq_length,
        vocab_size=ANY_TOKEN,
        seed=args.run.seed,
        validates=False,
        examples=args.loss.examples,
    )
    last_step = max(budget_of(args, corpus, order.batches).steps, state.step if state else 0)
    with args.explaining():
        check_run_length(args.run, sizes, last_step)
    if step > last_step:
        raise UserError(f"--step {step:,} lies beyond the run, which has {last_step:,} steps.")
    stream = training_stream(args, corpus, order, order.first_sample(last_step + 1), state.stream if state else None)
    first, count = order.first_sample(step), order.stride_of(step).batch_size
    if args.loss.examples:
        return _examples(args, tokenizer, stream, range(first, first + count))
    rows = truncated(stream.rows(first, count), order.stride_of(step).seq_length)
    mask_targets(rows.tokens[:, :-1], rows.targets, args.loss, tokenizer.eod_id)
    datasets = stream.datasets(first, count)
    sources, has_labels = [stream.paths[n] for n in datasets], [stream.has_labels[n] for n in datasets]
    is_trained = np.pad(rows.targets >= 0, ((0, 0), (1, 0))).tolist()
    return StepBatch(
        rows.tokens.tolist(), tokenizer, list(range(first, first + count)), sources, is_trained, has_labels
    )


def _examples(args: NeoXArgs, tokenizer: Tokenizer, stream: SampleStream, samples: range) -> StepBatch:
    """A reward model's sequences end with the token that it scores, which is shown as the trained one."""
    batch = StepBatch([], tokenizer, [], [], [], [])
    for sample in samples:
        for tokens, targets in read_example(stream, sample, args.loss).sequences:
            is_trained = np.append(False, targets >= 0)
            if args.loss.examples and args.loss.examples.is_scored:
                tokens, is_trained = tokens[:-1], np.arange(len(targets)) == len(targets) - 1
            batch.tokens.append(tokens.tolist())
            batch.is_trained.append(is_trained.tolist())
            batch.samples.append(sample)
            batch.sources.append(stream.document(sample)[0].name)
            batch.has_labels.append(True)
    return batch
