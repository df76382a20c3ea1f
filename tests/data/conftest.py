import functools
import http.server
import json
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from megatron_lite.cli import main
from megatron_lite.config.data import DataConfig, TokenizerConfig
from megatron_lite.data import load_tokenizer, open_corpus
from megatron_lite.utils.notices import forget_notices

TYPE_CODES = {"B": 1, "h": 3, "i": 4, "q": 5, "H": 8}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEGATRON_LITE_CACHE", str(tmp_path / "user-cache"))
    forget_notices()


@pytest.fixture
def write_pair():
    """Write a .bin/.idx pair field by field, with none of the product's code."""

    def write(prefix, documents, kind="H"):
        count, lengths = len(documents), [len(document) for document in documents]
        offsets = [sum(lengths[:n]) * struct.calcsize(kind) for n in range(count)]
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, TYPE_CODES[kind], count, count + 1)
        tables = struct.pack(f"<{count}i{count}q{count + 1}q", *lengths, *offsets, *range(count + 1))
        Path(prefix).parent.mkdir(exist_ok=True)
        Path(f"{prefix}.idx").write_bytes(header + tables)
        Path(f"{prefix}.bin").write_bytes(b"".join(struct.pack(f"<{len(d)}{kind}", *d) for d in documents))
        return documents

    return write


@pytest.fixture
def read_pair():
    def read(prefix):
        index, tokens = Path(f"{prefix}.idx").read_bytes(), Path(f"{prefix}.bin").read_bytes()
        code, count = struct.unpack_from("<BQ", index, 17)
        kind = next(kind for kind, known in TYPE_CODES.items() if known == code)
        table = struct.unpack_from(f"<{count}i{count}q", index, 34)
        return [list(struct.unpack_from(f"<{table[n]}{kind}", tokens, table[count + n])) for n in range(count)]

    return read


@pytest.fixture
def numbered():
    """Documents of random lengths in which no token occurs twice, so that a token tells where it came from."""

    def make(count, first=1, longest=30, seed=0):
        edges = first + np.cumsum([0, *np.random.RandomState(seed).randint(1, longest + 1, count)])
        return [list(range(edges[n], edges[n + 1])) for n in range(count)]

    return make


@pytest.fixture
def corpus():
    def open_(seq_length=8, vocab_size=60000, seed=1234, tokenizer=None, **keys):
        tokenizer = load_tokenizer(TokenizerConfig(**tokenizer or {}), demo=True)
        return open_corpus(DataConfig(**keys), tokenizer, seq_length=seq_length, vocab_size=vocab_size, seed=seed)

    return open_


@pytest.fixture
def write_jsonl():
    def write(path, values, key="text"):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text("".join(json.dumps({key: value}) + "\n" for value in values))

    return write


@pytest.fixture
def preprocess(read_pair):
    """Run the verb on bytes as tokens, and give the documents that it wrote."""

    def run(*arguments, key="text"):
        tokenizer = [] if "--vocab-file" in arguments else ["--tokenizer-type", "CharLevelTokenizer"]
        assert main(["preprocess", "--output-prefix", "out/x", *tokenizer, "--input", *arguments]) == 0
        return read_pair(f"out/x_{key}_document")

    return run


@pytest.fixture
def refusal(capsys):
    """Run the verb, expect it to refuse and to leave no output, and give its message."""

    def run(*arguments):
        capsys.readouterr()
        start = ["preprocess", "--output-prefix", "refused/x", "--tokenizer-type", "CharLevelTokenizer", "--input"]
        assert main([*start, *arguments]) == 2
        assert [path for path in Path("refused").glob("*") if path.suffix != ".lock"] == []
        return capsys.readouterr().err

    return run


@pytest.fixture
def server(tmp_path):
    """The test's folder over HTTP. Each name in `failing` answers 503 once."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path in served.failing:
                served.failing.remove(self.path)
                self.send_error(503)
            else:
                served.fetched.append(self.path)
                super().do_GET()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as served:
        served.url, served.failing, served.fetched = f"http://127.0.0.1:{served.server_port}", [], []
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture
def documents(corpus):
    """The training documents of a path, in file order, each as its ids or as (ids, labels)."""

    def read(path, **keys):
        (source,) = corpus(train_data_paths=path, **keys)._sources["train"]
        ids = [source.file[n].tolist() for n in range(len(source.file))]
        return ids if source.labels is None else [(row, source.labels[n].tolist()) for n, row in enumerate(ids)]

    return read


@pytest.fixture(scope="session")
def prose():
    """Real text that needs no file: the lines of two modules' documentation."""
    return [line.strip() for line in (json.__doc__ + np.__doc__).splitlines() if line.strip()]


@pytest.fixture(scope="session")
def bpe_folder(tmp_path_factory, prose):
    """A byte-level BPE as tokenizer.json, as vocab.json with merges.txt, and in with_bos/ with a BOS template."""
    folder = tmp_path_factory.mktemp("bpe")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(prose, 400, special_tokens=["<pad>", "<s>", "<|endoftext|>"], show_progress=False)
    bpe.save(str(folder / "tokenizer.json"))
    bpe.save_model(str(folder))
    (folder / "with_bos").mkdir()
    bpe.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    bpe.enable_truncation(4)
    bpe.save(str(folder / "with_bos" / "tokenizer.json"))
    return folder
