import base64
import json
import pickle
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data import load_tokenizer
from megatron_lite.data.tokenizers import UnencodableText
from megatron_lite.utils.errors import DataError

TEXT = "It's the object,  encoded\n\nas 12345 strings: 日本語 🙂"
RANKS = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"12", b"123", b"1234"]


def load(**keys):
    return load_tokenizer(TokenizerConfig(**keys))


def write_ranks(path, tokens=RANKS):
    Path(path).write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), n) for n, token in enumerate(tokens)))


@pytest.fixture(scope="module")
def files(tmp_path_factory, bpe_folder, prose):
    folder = shutil.copytree(bpe_folder, tmp_path_factory.mktemp("tokenizers") / "all")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose),
        model_prefix=str(folder / "pieces"),
        vocab_size=400,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    write_ranks(folder / "ranks.tiktoken")
    return folder


KINDS = {  # keys, and the vocabulary size, end-of-document id and BOS id
    "bytes": ({"tokenizer_type": "CharLevelTokenizer"}, (512, 0, None)),
    "json": ({"vocab_file": "tokenizer.json"}, (400, 2, 1)),
    "folder": ({"tokenizer_type": "HFTokenizer", "vocab_file": "with_bos"}, (400, 2, 1)),
    "gpt2": ({"vocab_file": "vocab.json", "merge_file": "merges.txt"}, (400, 2, 1)),
    "padded": ({"tokenizer_type": "HFGPT2Tokenizer", "vocab_file": "."}, (401, 2, 1)),
    "pieces": ({"vocab_file": "pieces.model"}, (400, 2, 1)),
    "ranks": ({"vocab_file": "ranks.tiktoken"}, (262 + 256, 263, 262)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_type_round_trips_text_and_survives_saving(files, kind):
    keys, numbers = KINDS[kind]
    tokenizer = load_tokenizer(TokenizerConfig(**keys), root=files)
    ids = tokenizer.encode(TEXT)
    assert (tokenizer.vocab_size, tokenizer.eod_id, tokenizer.bos_id) == numbers
    assert tokenizer.decode([*ids, tokenizer.eod_id, tokenizer.vocab_size]) == TEXT + tokenizer.eod_token
    assert tokenizer.encode_batch([TEXT, ""]) == [ids, []]

    Path("saved").mkdir()
    saved = tokenizer.save(Path("saved"))
    shutil.move("saved", "moved")
    for copy in (load_tokenizer(saved, root=Path("moved")), pickle.loads(pickle.dumps(tokenizer))):  # as workers get it
        assert (copy.vocab_size, copy.eod_id, copy.bos_id) == numbers
        assert (copy.encode(TEXT), copy.fingerprint) == (ids, tokenizer.fingerprint)


def test_fingerprints_differ(files):
    assert len({load_tokenizer(TokenizerConfig(**k), root=files).fingerprint for k, _ in KINDS.values()}) == len(KINDS)


def test_ids_are_those_of_the_libraries(files):
    expected = tokenizers.Tokenizer.from_file(str(files / "tokenizer.json")).encode(TEXT).ids
    for kind in ("json", "folder", "gpt2", "padded"):
        assert load_tokenizer(TokenizerConfig(**KINDS[kind][0]), root=files).encode(TEXT) == expected
    pieces = str(files / "pieces.model")
    assert load(vocab_file=pieces).encode(TEXT) == sentencepiece.SentencePieceProcessor(pieces).encode(TEXT)


def test_a_file_of_ranks():
    write_ranks("tokenizer.model")
    tokenizer = load(tokenizer_type="TiktokenTokenizer", vocab_file="tokenizer.model")
    assert tokenizer.encode("the the1234") == [257, 258, 260, ord("4")]  # digits go in threes
    assert tokenizer.eod_id not in tokenizer.encode("<|end_of_text|>")


def test_llama_3s_tokenizer_model_is_known_by_its_content():
    write_ranks("tokenizer.model")
    first = len(RANKS)
    for tokenizer in (load(vocab_file="."), load_tokenizer(load(vocab_file="tokenizer.model").save("s"), root="s")):
        assert tokenizer.encode_prompt("<|start_header_id|>the<|eot_id|>") == [first + 6, 257, first + 9]
        assert tokenizer.stop_ids == (first + 1, first + 8, first + 9)
    for name in ("<|eot_id|>", "<|reserved_special_token_7|>"):
        tokenizer = load(vocab_file=".", eod_token=name)
        assert (tokenizer.eod_id, tokenizer.eod_token) == (first + 9, "<|eot_id|>")
    with pytest.raises(DataError, match="Set tokenizer_type: TiktokenTokenizer"):
        load(vocab_file=".", tokenizer_type="SPMTokenizer")


def test_the_fingerprints_of_the_first_release_hold_whatever_lies_beside_the_file():
    """Checkpoints and token caches are matched by them."""
    write_ranks("tokenizer.model")
    Path("vocab.json").write_text(json.dumps({"<|endoftext|>": 0, "a": 1, "aa": 2, "[END]": 3}))
    Path("merges.txt").write_text("a a\n")
    Path("tokenizer_config.json").write_text(json.dumps({"eos_token": "[END]", "add_bos_token": True}))
    Path("generation_config.json").write_text(json.dumps({"eos_token_id": [3, 2]}))
    assert load(vocab_file="tokenizer.model").fingerprint == "6a55b56050ad8519b307dcecbc5f1fbf"
    assert load(vocab_file="vocab.json").fingerprint == "356ae9d41444c9faacc2da37dc0e5bca"
    assert load(vocab_file="vocab.json").stop_ids == (3, 2, 0)


def test_a_million_spaces_are_encoded_like_a_few(capfd):
    write_ranks("a.tiktoken", [*RANKS, b"  "])
    tokenizer, pair = load(vocab_file="a.tiktoken"), len(RANKS)
    for count in (3, 500_001):
        assert tokenizer.encode("a" + "  " * count + " the") == [ord("a"), *[pair] * count, 258]
    assert "panic" not in capfd.readouterr().err


def test_a_failure_of_the_library_says_which_text():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<|endoftext|>": 0, "a": 1}, unk_token="absent"))
    words.save("words.json")
    ranks = {base64.b64encode(token).decode(): n for n, token in enumerate(RANKS)}
    saved = {"version": 1, "pattern": "a|(b|bb)+(?=c)", "special_tokens": {"<|endoftext|>": 300}, "ranks": ranks}
    Path("tiktoken.json").write_text(json.dumps(saved))  # its backtracking gives up, which is a panic
    for keys in ({"vocab_file": "words.json"}, {"vocab_file": ".", "tokenizer_type": "TiktokenTokenizer"}):
        with pytest.raises(UnencodableText, match="fails on the text 'bbb") as caught:
            load(**keys).encode_batch(["a", "b" * 60, "a"])
        assert pickle.loads(pickle.dumps(caught.value)).index == 1


def test_a_saved_tiktoken_encoding_of_version_1():
    ranks = {base64.b64encode(token).decode(): n for n, token in enumerate(RANKS)}
    saved = {"version": 1, "pattern": r"\d+|\D", "special_tokens": {"<|endoftext|>": 300}, "ranks": ranks}
    Path("tiktoken.json").write_text(json.dumps(saved))
    tokenizer = load(tokenizer_type="TiktokenTokenizer", vocab_file="tiktoken.json")
    assert (tokenizer.encode("th1234"), tokenizer.decode([261, 280, 300])) == ([116, 104, 261], "1234<|endoftext|>")


def test_the_end_token_comes_from_the_key_or_the_models_settings(files):
    Path("tokenizer.json").write_text((files / "tokenizer.json").read_text().replace("<|endoftext|>", "[END]"))
    with pytest.raises(DataError, match="with eod_token"):
        load(vocab_file=".")
    assert load(vocab_file=".", eod_token="<pad>", bos_token="[END]").bos_id == 2
    Path("tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "[END]"}}))
    assert load(vocab_file=".").eod_id == load(vocab_file="tokenizer.json").eod_id == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "No tokenizer file is named"),
        ({"vocab_file": "data/20B_tokenizer.json"}, "does not exist"),
        ({"vocab_file": "pieces.model", "tokenizer_type": "HFTokenizer"}, "cannot be loaded as HFTokenizer"),
        ({"vocab_file": "tokenizer.json", "tokenizer_type": "SPMTokenizer"}, "cannot be loaded as SPMTokenizer"),
        ({"vocab_file": "merges.txt", "tokenizer_type": "TiktokenTokenizer"}, "cannot be loaded as Tiktoken"),
        ({"vocab_file": "vocab.json", "merge_file": "absent.txt"}, "needs its BPE merges"),
        ({"vocab_file": "with_bos", "tokenizer_type": "SPMTokenizer"}, "holds no tokenizer.model"),
        ({"vocab_file": "pieces.model", "eod_token": "<nothing>"}, "not a token of this tokenizer"),
    ],
)
def test_mistakes(files, keys, message):
    with pytest.raises(DataError, match=message):
        load_tokenizer(TokenizerConfig(**keys), root=files)


def test_a_hub_name_is_served_from_the_hubs_cache_without_a_network(files, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    commit, model = "0" * 40, Path("models--some--model")
    for folder in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (model / folder).mkdir(parents=True)
    (model / "refs/main").write_text(commit)
    (model / ".no_exist" / commit / "tokenizer_config.json").touch()
    shutil.copy(files / "tokenizer.json", model / "snapshots" / commit)

    assert load(vocab_file="some/model").fingerprint == load(vocab_file=str(files)).fingerprint
    with pytest.raises(DataError, match="some/other is no file or folder here"):
        load(vocab_file="some/other")


@pytest.mark.parametrize("tokens", [RANKS[1:], [*RANKS, b"th"]])
def test_incomplete_ranks_are_refused(tokens):
    write_ranks("a.tiktoken", tokens)
    with pytest.raises(DataError, match=r"single bytes|same rank"):
        load(vocab_file="a.tiktoken")
