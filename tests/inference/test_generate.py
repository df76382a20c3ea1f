import io
import json

import pytest
import torch
import transformers as hf

from megatron_lite import load_model
from megatron_lite.cli import deepy
from megatron_lite.cli.checkpoint_options import show
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.inference import GenerationConfig
from megatron_lite.data import load_tokenizer
from megatron_lite.inference.predictor import Predictor
from megatron_lite.inference.text import Codec, complete
from tests.interop.models import run
from tests.support import ROOT, python

PROMPTS = ["12 times", "130 times 4 is", "7"]


@pytest.fixture(scope="module")
def greedy(trained):
    """What transformers makes of a prompt."""
    model = hf.AutoModelForCausalLM.from_pretrained(trained / "hf")

    def continuation(prompt, count):
        given = torch.tensor([list(prompt.encode()) or [0]])
        new = model.generate(given, max_new_tokens=count, do_sample=False)[0, given.shape[1] :]
        return bytes(new.tolist()).decode().rstrip("\0")

    return continuation


@pytest.fixture
def generate_py(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*flags, expect=0, **keys):
        (tmp_path / "text.json").write_text(json.dumps({"load": str(trained / "saved")} | keys))
        assert deepy.main(["generate.py", str(trained / "run.yml"), "text.json", *flags]) == expect
        return capsys.readouterr()

    return call


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_verb_prints_transformers_greedy_text_alone(trained, greedy, capsys):
    def generate(*arguments, expect=0):
        return run(capsys, "generate", trained / "saved", *arguments, expect=expect)

    assert generate("--prompt", PROMPTS[0], "--max-tokens", 9).out == greedy(PROMPTS[0], 9) + "\n"
    assert generate("--max-tokens", 5).out == greedy("", 5) + "\n"
    batch = generate(*(f"--prompt={each}" for each in PROMPTS), "--max-tokens", 45).out.splitlines()
    assert [json.loads(line)["text"] for line in batch] == [greedy(each, 45) for each in PROMPTS]
    assert any(json.loads(line)["finished"] for line in batch)

    for flag in ("--temperature=2", "--top-k=20", "--top-p=0.99"):
        first, again, other = (generate(flag, "--seed", seed, "--max-tokens", 30).out for seed in (1, 1, 2))
        assert first == again != other
    assert "context of 64 tokens is full" in generate("--prompt", "1 " * 31 + "t").err
    assert "has 64 tokens" in generate("--prompt", "x" * 64, expect=2).err
    assert "top_p" in generate("--top-p", 2, expect=2).err
    assert "UTF-8" in generate("--prompt", "\udcff", expect=2).err
    assert "no effect" in generate("--set", "hidden_size=8", expect=2).err


def test_prompts_from_a_file(generate_py, greedy, trained, tmp_path):
    (tmp_path / "in.txt").write_text("\r\n--\r\n".join(PROMPTS) + "\r\n--\r\n \r\n", encoding="utf-16")
    generate_py("-i", "in.txt", "-o", "new/out.jsonl", prompt_end="\n--\n", maximum_tokens=4, return_logits=True)
    lines = lines_of(tmp_path / "new/out.jsonl")
    assert [(line["context"], line["text"], line["length"]) for line in lines] == [
        (each, greedy(each, 4), 4) for each in PROMPTS
    ]
    generate_py("-i", "in.txt", "--iteration", "30", prompt_end="\n--\n", maximum_tokens=1, return_logits=True)
    expected = load_model(trained / "saved/global_step30")(torch.tensor([list(b"7")]))[0].detach()
    torch.testing.assert_close(torch.tensor(lines_of(tmp_path / "samples.txt")[2]["logits"]), expected)

    assert "overwrite the prompts" in generate_py("-i", "in.txt", "-o", "in.txt", expect=2).err
    assert "cannot be read" in generate_py("-i", "absent.txt", expect=2).err
    assert "sample_input_file" in generate_py(text_gen_type="input-file", expect=2).err
    assert "`load` is not set" in generate_py(load=None, expect=2).err
    assert "rotary_emb_base is 10000" in generate_py(rotary_emb_base=50, expect=2).err


def test_unconditional_samples_and_the_passes_that_they_take(generate_py, tmp_path, monkeypatch):
    shapes, transform = [], Predictor.transform
    monkeypatch.setattr(Predictor, "transform", lambda *all_: shapes.append(all_[1].shape) or transform(*all_))
    texts = []
    for keys, expected in [
        ({}, [(4, 1)] * 3),
        ({"recompute": True}, [(4, 1), (4, 2), (4, 3)]),
        ({"inference_batch_tokens": 8}, [(2, 1)] * 6),
    ]:
        keys["sample_output_file"] = "drawn.jsonl"
        generate_py(text_gen_type="unconditional", num_samples=4, temperature=0.9, maximum_tokens=3, **keys)
        texts.append([line["text"] for line in lines_of(tmp_path / "drawn.jsonl")])
        assert shapes == expected
        shapes.clear()
    assert texts[0] == texts[1] == texts[2] and len(set(texts[0])) > 1


def test_typed_prompts(generate_py, greedy, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("12 times\n\n7"))
    printed = generate_py(text_gen_type="interactive", maximum_tokens=4).out
    assert printed == f"{greedy('12 times', 4)}\n{greedy('7', 4)}\n"


def test_streaming_never_shows_half_a_character(trained):
    class Scripted(Predictor):
        script = iter("a猫é".encode() + b"\0")

        def logits(self, stream):
            return torch.eye(514)[[next(self.script)]]

    pieces, codec = [], Codec(load_tokenizer(TokenizerConfig(tokenizer_type="CharLevelTokenizer")))
    complete(Scripted(load_model(trained / "saved")), codec, ["猫猫猫"], GenerationConfig(), 0, pieces.append)
    assert list(filter(None, pieces)) == ["a", "猫", "é"]


def test_a_terminal_without_unicode_gets_escapes(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    show("é")
    assert terminal.buffer.getvalue() == b"\\xe9\n"


@pytest.mark.slow
def test_the_script(trained, greedy, tmp_path):
    python(
        ROOT / "generate.py", trained / "run.yml", f"--set=load={trained}/saved", "--set=maximum_tokens=5", cwd=tmp_path
    )
    assert lines_of(tmp_path / "samples.txt")[0]["text"] == greedy("", 5)
