"""From a stream of records to token files, in memory that does not grow with the input."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from megatron_lite.data.encoding import Encoder
from megatron_lite.data.readers import Record
from megatron_lite.data.token_file import TokenFileWriter, write_token_file
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import is_first_rank, say

Encoded = list[tuple[np.ndarray, np.ndarray]]  # tokens and lengths, for each field of the records

_BATCH_SIZE = 1 << 19  # characters or ids
_RECORD_OVERHEAD = 64  # so that a batch of tiny records is bounded too
_SECONDS_BETWEEN_LINES = 30  # of progress, in a log

_worker_encoder: Encoder


def write_records(
    records: Iterable[Record],
    encoder: Encoder,
    outputs: Mapping[Path, np.dtype],
    name: str,
    workers: int = 1,
    expected: int | None = None,
    progress_interval: int = 1,
) -> list[TokenFileWriter]:
    """Write each field of the records to its own prefix in `outputs`, in input order. Returns the finished writers."""
    with ExitStack() as stack:
        writers = [stack.enter_context(write_token_file(prefix, dtype)) for prefix, dtype in outputs.items()]
        hidden = not (sys.stderr.isatty() and is_first_rank())
        bar = stack.enter_context(tqdm(total=expected, unit=" documents", miniters=progress_interval, disable=hidden))
        last_line = time.monotonic()
        for encoded in stack.enter_context(closing(_encode_in_order(_batches(records), encoder, workers))):
            for writer, (tokens, lengths) in zip(writers, encoded, strict=True):
                writer.add(tokens, lengths)
            bar.set_postfix_str(f"{writers[0].token_count:,} tokens", refresh=False)
            bar.update(len(encoded[0][1]))
            if hidden and time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
                say(f"{writers[0].documents:,} documents, {writers[0].token_count:,} tokens so far")
                last_line = time.monotonic()
        if not all(writer.documents for writer in writers):
            raise DataError(f"{name} holds no document: every record is empty or was skipped. Nothing was written.")
    return writers


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += sum(map(len, record)) + _RECORD_OVERHEAD
        if size >= _BATCH_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode_in_order(batches: Iterable[list[Record]], encoder: Encoder, workers: int) -> Generator[Encoded, None, None]:
    pool: Executor
    if workers == 1:  # with two threads the tokenizer works on one batch while Python handles the other
        pool, encode = ThreadPoolExecutor(2), partial(_encode, encoder)
    else:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (encoder,))
        encode = partial(_encode_in_worker)
    pending: deque[Future[Encoded]] = deque()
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


def _encode(encoder: Encoder, batch: list[Record]) -> Encoded:
    return [encoder.encode(field) for field in zip(*batch, strict=True)]


def _encode_in_worker(batch: list[Record]) -> Encoded:
    return _encode(_worker_encoder, batch)


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers are the parallelism
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
