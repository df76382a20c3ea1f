"""Work out what a config asks for, without building a model: the vocabulary, the length of the run, its samples."""

from dataclasses import dataclass
from fnmatch import filter as matching
from typing import Any

from megatron_lite.checkpoint import Start, peek_start
from megatron_lite.config import NeoXArgs
from megatron_lite.config.model import round_up
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.config.section import KeyProblem
from megatron_lite.data import Corpus, SampleStream, Tokenizer, load_tokenizer, open_corpus
from megatron_lite.errors import DataError
from megatron_lite.model import Build, LanguageModel
from megatron_lite.notices import say
from megatron_lite.training.resume import check_same_model, resumed_state
from megatron_lite.training.schedules import build_schedule
from megatron_lite.training.state import ReadingOrder, Stride, TrainState

TOKENS_PER_PARAMETER = 20


@dataclass(frozen=True)
class Job:
    args: NeoXArgs
    """With `padded_vocab_size` filled in, and `checkpoint_factor` in steps."""
    tokenizer: Tokenizer
    corpus: Corpus
    sizes: BatchSizes
    total_steps: int
    eval_interval: int
    state: TrainState
    """Where the run stands as it starts."""
    train: SampleStream
    valid: SampleStream | None
    test: SampleStream | None


def open_job(args: NeoXArgs, world_size: int, start: Start | None) -> Job:
    """Opens the data, building any cache that is missing."""
    tokenizer = load_tokenizer(args.tokenizer, demo=args.data.is_demo)
    args = with_vocabulary(args, tokenizer)
    _check_names(args)
    if start is not None:
        check_same_model(args, tokenizer, start)
    sizes, run = args.batch_sizes(world_size), args.run
    corpus = open_corpus(
        args.data, tokenizer, seq_length=sizes.seq_length, vocab_size=args.model.vocab_size, seed=run.seed
    )
    total_steps = run_length(args, sizes, corpus)
    if isinstance(period := args.checkpoint.checkpoint_factor, str):
        args = args.with_keys(checkpoint_factor=max(1, sizes.steps_in(period, total_steps)))
    state = TrainState(
        schedule=build_schedule(args, sizes, total_steps),
        optimizer=args.optimization.choice.family,
        world_size=world_size,
        order=ReadingOrder(strides=[Stride(step=1, sample=0, batch_size=sizes.samples)]),
    )
    if start is not None and not start.weights_only:
        state = resumed_state(args, start, state)

    eval_interval = max(1, sizes.steps_in(run.eval_interval, total_steps))
    per_evaluation = run.eval_iters * sizes.samples
    return Job(
        args,
        tokenizer,
        corpus,
        sizes,
        total_steps,
        eval_interval,
        state,
        train=training_stream(args, corpus, state.order.first_sample(max(total_steps, state.step) + 1), state.stream),
        valid=corpus.stream("valid", (total_steps // eval_interval + 1) * per_evaluation) if run.eval_iters else None,
        test=corpus.stream("test", per_evaluation) if run.eval_iters else None,
    )


def prepare(args: NeoXArgs, world_size: int) -> None:
    job = open_job(args, world_size, peek_start(args.checkpoint))
    say(f"The caches are ready: {job.train.describe()}")


def training_stream(args: NeoXArgs, corpus: Corpus, samples: int, resume: dict[str, Any] | None) -> SampleStream:
    stream = corpus.stream("train", max(1, samples), resume, by_epochs=args.run.train_epochs is not None)
    if stream is None:
        raise DataError("There is no training data. Set train_data_paths, or give `split` a share for training.")
    return stream


def with_vocabulary(args: NeoXArgs, tokenizer: Tokenizer) -> NeoXArgs:
    model = args.model
    if model.padded_vocab_size is None:
        return args.with_keys(padded_vocab_size=round_up(tokenizer.vocab_size, model.make_vocab_size_divisible_by))
    if model.padded_vocab_size < tokenizer.vocab_size:
        with args.explaining():
            raise KeyProblem(f"the tokenizer has {tokenizer.vocab_size:,} ids; raise it to that", "padded_vocab_size")
    return args


def run_length(args: NeoXArgs, sizes: BatchSizes, corpus: Corpus | None) -> int:
    """In steps. Only a length in epochs needs the corpus."""
    run = args.run
    if run.train_epochs is not None:
        assert corpus is not None
        return int(run.train_epochs * corpus.epoch_samples()) // sizes.samples
    if run.chinchilla_multiple is not None:
        parameters = LanguageModel(Build(args.model)).parameter_count
        return int(run.chinchilla_multiple * TOKENS_PER_PARAMETER * parameters) // sizes.tokens
    return run.train_iters or (run.train_tokens or 0) // sizes.tokens


def _check_names(args: NeoXArgs) -> None:
    names = LanguageModel(Build(args.model)).specs if args.model.reinitialize else {}
    with args.explaining():
        for pattern in args.model.reinitialize:
            if not matching(names, pattern):
                examples = ", ".join(list(names)[:5])
                raise KeyProblem(f"'{pattern}' matches no parameter; their names are like {examples}", "reinitialize")
        if any(token >= args.model.vocab_size for token in args.loss.masked_target_ids):
            raise KeyProblem(f"the vocabulary has only {args.model.vocab_size:,} ids", "masked_target_ids")
