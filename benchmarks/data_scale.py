"""The data path at scale.

    python benchmarks/data_scale.py index [--scale 0.1]     the sample index of a dataset the size of the Pile
    python benchmarks/data_scale.py preprocess              preprocess beside the bare tokenizer, and its memory

Each measurement has its own process. Peak memory is read from /proc, so this needs Linux. The exit code is 1 if a
target is missed. At full scale `index` needs 7 GB of disk, on a file system with sparse files.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from megatron_lite import cli
from megatron_lite.config.data import DataConfig, TokenizerConfig
from megatron_lite.data import SampleStream, demo, load_tokenizer, open_corpus
from megatron_lite.data.token_file import bin_and_idx, write_index

PILE_DOCUMENTS, PILE_SAMPLES, SEQ_LENGTH = 200_000_000, 143_000 * 1024, 2048

Job = Callable[[], object]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float  # resident memory, which includes the pages of mapped files

    def __str__(self) -> str:
        return f"{self.seconds:7.2f} s, {self.cpu_seconds:7.2f} CPU s, peak {self.peak_gb:.3f} GB"


def measure(prepare: Callable[..., Job], *arguments: object) -> Cost:
    """The cost of the job that `prepare` returns."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure_here, partial(prepare, *arguments)).result()


def _measure_here(prepare: Callable[[], Job]) -> Cost:
    job = prepare()
    start, cpu_start = time.perf_counter(), time.process_time()
    job()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return Cost(seconds, cpu_seconds, int(peak) * 1024 / 1e9)


def write_sparse_dataset(prefix: Path, documents: int) -> int:
    """A real index with long-tailed lengths, over a .bin that is one hole. Returns the number of tokens."""
    random, tokens = np.random.default_rng(0), 0
    bin_path, idx_path = bin_and_idx(prefix)
    with tempfile.TemporaryFile(dir=prefix.parent) as lengths:
        for first in range(0, documents, 1 << 20):
            block = 1 + random.lognormal(6.5, 1.3, min(1 << 20, documents - first)).astype("<i4")
            lengths.write(block.data)
            tokens += int(block.sum(dtype=np.int64))
        write_index(idx_path, lengths, np.dtype("<u2"))
    with bin_path.open("wb") as file:
        file.truncate(2 * tokens)
    return tokens


def open_stream(prefix: Path, samples: int) -> SampleStream | None:
    data, tokenizer = DataConfig(train_data_paths=(str(prefix),)), load_tokenizer(TokenizerConfig(), demo=True)
    return open_corpus(data, tokenizer, seq_length=SEQ_LENGTH, vocab_size=50304, seed=1234).stream("train", samples)


def opening(prefix: Path, samples: int) -> Job:
    return partial(open_stream, prefix, samples)


def index_benchmark(folder: Path, scale: float) -> bool:
    documents, samples = round(PILE_DOCUMENTS * scale), round(PILE_SAMPLES * scale)
    tokens = write_sparse_dataset(folder / "pile", documents)
    print(f"{documents:,} documents, {tokens:,} tokens, {samples:,} samples of {SEQ_LENGTH}")
    cold = measure(opening, folder / "pile", samples)
    print(f"check the files and build the index: {cold}   (target: {120 * scale:g} s, {8 * scale:g} GB)")
    print(f"open it again:                       {measure(opening, folder / 'pile', samples)}")
    return cold.seconds <= 120 * scale and cold.peak_gb <= 8 * scale


def write_corpus(path: Path, megabytes: float) -> None:
    with path.open("w") as file:
        for text in cycle(demo.demo_documents(demo.demo_files())):
            file.write(json.dumps({"text": text}) + "\n")
            if file.tell() >= megabytes * 1e6:
                break


def preprocessing(corpus: Path, vocab_file: Path) -> Job:
    flags = ["--input", corpus, "--output-prefix", corpus.with_suffix(""), "--vocab-file", vocab_file, "--append-eod"]

    def job() -> None:
        if cli.main(["preprocess", *map(str, flags)]) != 0:
            raise RuntimeError("preprocess failed")

    return job


def bare_tokenising(corpus: Path, vocab_file: Path) -> Job:
    """The library's fastest call, on texts that are in memory already, with its results thrown away."""
    tokenizer = tokenizers.Tokenizer.from_file(str(vocab_file))
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    return lambda: [len(tokenizer.encode_batch_fast(texts[n : n + 1000])) for n in range(0, len(texts), 1000)]


def preprocess_benchmark(folder: Path, tokenizer: str, megabytes: float, repeats: int) -> bool:
    vocab_file = folder / str(load_tokenizer(TokenizerConfig(vocab_file=tokenizer)).save(folder).vocab_file)
    small, large = folder / "small.jsonl", folder / "large.jsonl"
    write_corpus(small, megabytes / 10)
    write_corpus(large, megabytes)
    tenth = measure(preprocessing, small, vocab_file)
    print(f"preprocess, {megabytes / 10:4g} MB:     {tenth}")
    speeds, growth = [], 0.0
    for _ in range(repeats):
        bare, ours = measure(bare_tokenising, large, vocab_file), measure(preprocessing, large, vocab_file)
        print(f"bare tokenizer, {megabytes:4g} MB: {bare}\npreprocess, {megabytes:4g} MB:     {ours}")
        speeds.append(bare.seconds / ours.seconds)
        growth = max(growth, ours.peak_gb / tenth.peak_gb)
    speed = statistics.median(speeds)
    print(f"speed: {speed:.0%} of the bare tokenizer's (target: 85%)")
    print(f"memory on ten times the input: {growth:.2f} times (target: 1.25)")
    return speed >= 0.85 and growth <= 1.25


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("index", "preprocess"))
    parser.add_argument("--folder", help="where to write the temporary files")
    parser.add_argument("--scale", type=float, default=1.0, help="fraction of the Pile's size")
    parser.add_argument("--tokenizer", default="EleutherAI/pythia-160m")
    parser.add_argument("--megabytes", type=float, default=30, help="size of the larger corpus")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        if arguments.part == "index":
            met = index_benchmark(Path(folder), arguments.scale)
        else:
            met = preprocess_benchmark(Path(folder), arguments.tokenizer, arguments.megabytes, arguments.repeats)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
