import io
import json
import shutil

import pytest
import torch
import transformers as hf

from megatron_lite import UserError, load_config, load_model
from megatron_lite.cli import deepy
from megatron_lite.cli.checkpoint_options import show
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.inference import GenerationConfig
from megatron_lite.data import load_tokenizer
from megatron_lite.inference import evaluate_checkpoint as job
from megatron_lite.inference.predictor import Predictor
from megatron_lite.inference.prompts import read_prompts, typed_prompts
from megatron_lite.inference.text import Codec, complete
from megatron_lite.model import LanguageModel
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-be", "utf-32"])
def test_prompts_read_alike_however_they_were_saved_joined_or_piped(tmp_path, monkeypatch, encoding):
    text, expected = "Größe\r\nof it\r\n--\r\n\ufeff猫\r\n--\r\n", ["Größe\nof it", "猫"]
    (file := tmp_path / "in.txt").write_bytes(text.encode(encoding))
    assert read_prompts(file, "\n--\n") == read_prompts(file, "\r\n--\r\n") == expected
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeff" + text, newline="\n"))
    assert list(typed_prompts("\n--\n")) == expected
    file.write_bytes("first\nse\0cond".encode(encoding))
    with pytest.raises(UserError, match="line 2 has a NUL"):
        read_prompts(file, "\n")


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


@pytest.fixture
def matmul():
    torch.set_float32_matmul_precision("highest")
    yield torch.backends.cuda.matmul
    torch.set_float32_matmul_precision("highest")


def test_keys_of_how_a_model_runs_have_an_effect_or_a_notice(generate_py, trained, matmul, capsys, monkeypatch):
    selectors, build = [], LanguageModel.__init__
    monkeypatch.setattr(LanguageModel, "__init__", lambda *all_: selectors.append(all_[1].kernels) or build(*all_))

    run(capsys, "generate", trained / "saved", "--set=allow_tf32=true", "--set=kernel_backends.swiglu=reference")
    assert torch.get_float32_matmul_precision() == "high"
    assert matmul.fp32_precision == "tf32" and "swiglu: reference" in map(str, selectors[-1].choices)
    assert "notice" not in generate_py(maximum_tokens=1).err
    assert matmul.fp32_precision == "ieee" and "swiglu: reference" not in map(str, selectors[-1].choices)

    keys = {"compile": True, "model_parallel_size": 2, "kernel_backends": {"attention": "flash_attn_2"}}
    printed = generate_py(maximum_tokens=1, **keys).err
    assert "only training uses compile, model_parallel_size" in printed and "runs only on cuda" in printed
    assert "Did you mean 'swiglu'" in generate_py(kernel_backends={"swigl": "numba"}, expect=2).err


def test_an_evaluation_job_runs_the_model_as_its_training_run_does(trained, matmul, tmp_path, monkeypatch):
    keys = {"precision": "bfloat16", "force_precision": True, "allow_tf32": True, "eval_launcher": "slurm"}
    shutil.copytree(trained / "saved/global_step30", tmp_path / "copy")
    job.write_order(tmp_path / "copy", load_config([], keys), tmp_path / "results.json")

    class Tasks:
        def __init__(self, config):
            pass

        def run(self, server, step):
            model = server.predictor.model
            raise UserError(f"{model.head.weight.dtype} {matmul.fp32_precision}")

    monkeypatch.setattr(job, "Tasks", Tasks)
    monkeypatch.setattr("sys.stderr", printed := io.StringIO())
    job.main(tmp_path / "copy", [])
    assert printed.getvalue() == "error: torch.bfloat16 tf32\n"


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
