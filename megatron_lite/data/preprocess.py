"""From a stream of records to token files, in memory that does not grow with the input."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from tqdm import tqdm

from megatron_lite.data.encoding import Encoded, Encoder
from megatron_lite.data.readers import Reading, Record
from megatron_lite.data.readers.records import BadRecord
from megatron_lite.data.token_file import TokenFileWriter, write_token_file
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import is_first_rank, say

Batch = list[tuple[str, Record]]  # each record with its place
Result = tuple[list[Encoded], list[tuple[str, str]]]  # each field of a batch; the place and reason of each failure

LABEL_TYPE = np.dtype("<i4")

_BATCH_SIZE = 1 << 19  # characters or ids
_RECORD_OVERHEAD = 64  # so that a batch of tiny records is bounded too
_SECONDS_BETWEEN_LINES = 30  # of progress, in a log


class BatchEncoder(Protocol):
    def encode(self, documents: Sequence[Any], /) -> Encoded: ...


class Pace(NamedTuple):
    workers: int = 1
    expected: int | None = None  # documents
    progress_interval: int = 1


_worker_encoder: BatchEncoder


def write_records(
    records: Iterable[tuple[str, Record]],
    reading: Reading,
    encoder: Encoder,
    outputs: Mapping[Path, np.dtype],
    labels_output: Path,
    name: str,
    pace: Pace | None = None,
) -> dict[Path, TokenFileWriter]:
    """Write each field of the records to its own prefix in `outputs`, in input order. Returns the finished writers.

    `labels_output` is written only if a record has labels that differ from its tokens.
    """
    with ExitStack() as stack:
        writers = {prefix: stack.enter_context(write_token_file(prefix, dtype)) for prefix, dtype in outputs.items()}
        fields, labels = list(writers.values()), None
        for encoded in stack.enter_context(closing(encode_records(records, reading, encoder, pace or Pace()))):
            first = encoded[0]
            if labels is None and first.labels is not None:
                labels = writers[labels_output] = stack.enter_context(write_token_file(labels_output, LABEL_TYPE))
                labels.add_all_of(fields[0])
            if labels is not None:
                labels.add(first.tokens if first.labels is None else first.labels, first.lengths)
            for writer, field in zip(fields, encoded, strict=True):
                writer.add(field.tokens, field.lengths)
        if not all(writer.documents for writer in fields):
            raise DataError(f"{name} holds no document: every record is empty or was skipped. Nothing was written.")
    return writers


def encode_records(
    records: Iterable[tuple[str, Record]], reading: Reading, encoder: BatchEncoder, pace: Pace
) -> Generator[list[Encoded], None, None]:
    """Each field of one batch after another, in input order. It shows the progress, and names bad records."""
    hidden = not (sys.stderr.isatty() and is_first_rank())
    documents, tokens, last_line = 0, 0, time.monotonic()
    with ExitStack() as stack:
        bar = tqdm(total=pace.expected, unit=" documents", miniters=pace.progress_interval, disable=hidden)
        stack.enter_context(bar)
        stack.callback(reading.report_skipped)
        for encoded, failures in stack.enter_context(
            closing(_encode_in_order(_batches(records), encoder, pace.workers))
        ):
            for place, reason in failures:
                reading.reject(place, BadRecord(reason))
            yield encoded
            documents, tokens = documents + len(encoded[0].lengths), tokens + len(encoded[0].tokens)
            bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
            bar.update(len(encoded[0].lengths))
            if hidden and time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
                say(f"{documents:,} documents, {tokens:,} tokens so far")
                last_line = time.monotonic()


def _batches(records: Iterable[tuple[str, Record]]) -> Iterator[Batch]:
    batch, size = [], 0
    for place, record in records:
        batch.append((place, record))
        size += sum(map(len, record)) + _RECORD_OVERHEAD
        if size >= _BATCH_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode_in_order(batches: Iterable[Batch], encoder: BatchEncoder, workers: int) -> Generator[Result, None, None]:
    pool: Executor
    if workers == 1:  # with two threads the tokenizer works on one batch while Python handles the other
        pool, encode = ThreadPoolExecutor(2), partial(_encode, encoder)
    else:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (encoder,))
        encode = partial(_encode_in_worker)
    pending: deque[Future[Result]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor as error:
        raise DataError("A worker was killed, perhaps for lack of memory. Try fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _encode(encoder: BatchEncoder, batch: Batch) -> Result:
    def fields(records: Batch) -> list[Encoded]:
        return [encoder.encode([record[n] for _, record in records]) for n in range(len(batch[0][1]))]

    try:
        return fields(batch), []
    except (DataError, MemoryError):
        pass  # find out which records are at fault
    good, failures = [], []
    for place, record in batch:
        try:
            fields([(place, record)])
            good.append((place, record))
        except DataError as error:
            failures.append((place, str(error)))
        except MemoryError:
            failures.append((place, "the tokens of this document do not fit in memory"))
    return fields(good), failures


def _encode_in_worker(batch: Batch) -> Result:
    return _encode(_worker_encoder, batch)


def _start_worker(encoder: BatchEncoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers are the parallelism
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
