"""Fine-tuning on conversations, and talking to the result here and in transformers."""

import io
import json
from itertools import product

import pytest
import torch
import transformers

import megatron_lite as ml
from megatron_lite.config import load_config
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data import load_tokenizer
from megatron_lite.data.chat.conversation import conversation_of
from megatron_lite.data.chat.encoding import ChatEncoder
from megatron_lite.data.tokenizers.conversion import as_backend
from megatron_lite.training.job import open_job
from tests.chat.samples import CHATML, messages, sums, write_rows, write_tokenizer
from tests.interop.models import run
from tests.support import command, run_record, series, train_here, train_on_ranks, write_config

TALK = [messages("a", "x"), messages("b", "yy", "a", "z"), messages(("system", "s"), "a", "w")]


def summed_loss(logits_of, encoded):
    """Each conversation alone, through a plain cross-entropy. With the number of targets."""
    loss, count = 0.0, 0
    for each in encoded:
        ids, labels = torch.tensor(each.ids).long(), torch.tensor(each.labels).long()
        with torch.no_grad():
            loss += float(torch.nn.functional.cross_entropy(logits_of(ids[None])[0, :-1], labels[1:], reduction="sum"))
        count += int((labels >= 0).sum())
    return loss, count


def encoded_rows(tokenizer, rows):
    return list(map(ChatEncoder(tokenizer).encode_one, (conversation_of(row, "messages") for row in rows)))


def test_packed_conversations_see_only_themselves(tmp_path, capsys):
    """With learned positions and every built-in mixer, and through `valid_sets` and `eval --data` too."""
    path = write_rows("chats.jsonl", rows := sums(12))
    mixers = ["global", "mamba", "mamba2", "mamba3", "gated_deltanet"]
    keys = {"attention_config": mixers, "num_layers": 5, "pos_emb": "learned", "seq_length": 128}
    keys |= {f"{name}_head_size": 8 for name in ("mamba2", "mamba3", "deltanet_key", "deltanet_value")}
    keys |= {"mamba2_state_size": 16, "mamba3_state_size": 16, "deltanet_value_heads": 8}
    keys |= {"data_path": path, "split": "1", "chat_template": "plain", "train_iters": 1, "eval_iters": 1}
    job = open_job(load_config(write_config(tmp_path, **keys)), 1, None)
    keys |= {"train_batch_size": job.corpus.epoch_samples(), "train_micro_batch_size_per_gpu": 1}
    keys |= {"optimizer": {"type": "Adam", "params": {"lr": 1e-12}}, "valid_sets": {"held": path}}
    logs = train_here(tmp_path, **keys, save="saved")
    assert keys["train_batch_size"] < 8 and "of 12 conversations, 0 cut" in capsys.readouterr().err
    assert run_record(logs)["config"]["document_masking"] is True

    loss, count = summed_loss(ml.load_model("saved"), encoded_rows(ml.load_tokenizer("saved"), rows))
    run(capsys, "eval", "saved", "--data", path, "--output", "out.json")
    scored = json.loads((tmp_path / "out.json").read_text())["data"][path]
    losses = [series(logs)[0], series(logs, "validation/held/lm_loss")[-1], scored["loss"]]
    assert losses == pytest.approx([loss / count] * 3, rel=1e-5) and scored["tokens"] == count


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A base tokenizer, which has the control tokens and no template. The run is stopped and resumed."""
    folder = tmp_path_factory.mktemp("tuned")
    write_tokenizer(folder / "base", None)
    (folder / "t.jinja").write_text(CHATML)
    keys = {"attention_config": None, "norm": "rmsnorm", "activation": "swiglu", "ffn_hidden_size": 64}
    keys |= {"tokenizer_type": None, "vocab_file": folder / "base", "seq_length": 64, "train_iters": 90}
    keys |= {"data_path": write_rows(folder / "a.jsonl", [{"messages": each} for each in TALK]), "split": "1"}
    keys |= {"train_batch_size": 2, "gradient_clipping": 1.0, "save": folder / "saved", "load": folder / "saved"}
    train_here(folder, **keys, chat_template=folder / "t.jinja", exit_interval=80)
    (folder / "t.jinja").unlink()
    train_here(folder, **keys)  # the checkpoint has the template
    return folder / "saved"


def test_generate_answers_and_stops_at_the_turns_end(tuned, capsys, monkeypatch):
    assert run(capsys, "generate", tuned, "--chat", "--prompt", "a").out == "x\n"
    assert run(capsys, "generate", tuned, "--chat", "--system", "s", "--prompt", "a").out == "w\n"
    lines = run(capsys, "generate", tuned, "--chat", "--prompt", "a", "--prompt", "b").out.splitlines()
    assert [(each["context"], each["text"]) for each in map(json.loads, lines)] == [("a", "x"), ("b", "yy")]
    assert "cut at 1 tokens" in run(capsys, "generate", tuned, "--chat", "--prompt", "b", "--max-tokens", 1).err
    assert "Add --chat" in run(capsys, "generate", tuned, "--system", "s", expect=2).err

    monkeypatch.setattr("sys.stdin", io.StringIO("b\na\nb\n"))
    printed = run(capsys, "generate", tuned, "--chat")
    assert printed.out.startswith("yy\nz\n") and "oldest turns are left out" in printed.err


def test_transformers_chats_with_the_export(tuned, capsys):
    run(capsys, "export", tuned, "hf")
    chat = transformers.pipeline("text-generation", "hf", device="cpu")
    for turns in TALK:
        assert chat(turns[:-1], do_sample=False, max_new_tokens=9)[0]["generated_text"] == turns


def test_a_base_model_is_given_control_tokens(tmp_path, capsys):
    """As docs/chat.md has it. The data are GPT-NeoX's token files, packed by best fit."""
    backend = as_backend(load_tokenizer(TokenizerConfig(), demo=True), adds_bos=False)
    backend.save("base.json")
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    backend.save("chat.json")
    keys = {"tokenizer_type": None, "train_iters": 1, "attention_config": None, "seq_length": 64}
    train_here(tmp_path, "base", **keys, vocab_file="base.json", padded_vocab_size=256, save="base-model")
    flags = ("--input", write_rows("a.jsonl", sums(20)), "--tokenizer-path", "chat.json", "--chat-template", CHATML)
    run(capsys, "preprocess-chat", *flags, "--output-prefix", "a")
    keys |= {"data_path": None, "split": None, "train_data_paths": "a_messages_document", "pack_impl": "best_fit"}
    keys |= {"train_label_data_paths": "a_messages_label_document", "chat_template": CHATML}
    logs = train_here(tmp_path, **keys, vocab_file="chat.json", load="base-model", finetune=True, save="saved")
    assert ml.load_tokenizer("saved").stop_ids == (257, 0) and run_record(logs)["config"]["document_masking"]
    assert len(series(logs)) == 1


@pytest.mark.wide
def test_the_layout_does_not_change_the_run(tmp_path):
    keys = {"data_path": tmp_path / write_rows("a.jsonl", sums(60)), "chat_template": "plain", "seq_length": 96}
    keys |= {"train_iters": 3, "eval_iters": 1, "valid_sets": {"held": tmp_path / write_rows("b.jsonl", sums(9))}}
    layouts = {
        "tensor": {"model_parallel_size": 2, "sequence_parallel": True},
        "pipeline": {"pipe_parallel_size": 2, "checkpoint_activations": True},
        "context": {"context_parallel_size": 2},
        "zero": {"zero_optimization": {"stage": 3}},
    }
    alone = train_here(tmp_path, **keys)
    train_on_ranks(2, tmp_path, {name: keys | layout for name, layout in layouts.items()})
    for name, metric in product(layouts, ("train/lm_loss", "train/grad_norm", "validation/held/lm_loss")):
        assert series(tmp_path / name, metric) == pytest.approx(series(alone, metric), rel=1e-4), name


@pytest.mark.wide
def test_smollm2_has_transformers_ids_and_first_loss(tmp_path, capsys):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    talks = [
        messages("What is 2 + 2?", "4.", "And doubled?", " It is 8.\n"),
        messages(("system", "Answer briefly."), "Name a colour.", "Blue."),
        messages("¿Qué tal? 你好", "Très bien, спасибо 🙂"),
    ]
    run(capsys, "import", name, "base", "--no-check")
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    encoded = encoded_rows(ml.load_tokenizer("base"), rows := [{"messages": each} for each in talks])
    assert [each.ids.tolist() for each in encoded] == [theirs.apply_chat_template(each)["input_ids"] for each in talks]
    answers = [
        "".join(turn["content"] + "<|im_end|>" for turn in each if turn["role"] == "assistant") for each in talks
    ]
    trained = [theirs.decode(each.labels[each.labels >= 0]) for each in encoded]
    assert [text.lstrip("\n").replace(">\n ", "> ") for text in trained] == answers  # "\n " is one token

    keys = {"train_data_paths": write_rows("a.jsonl", rows), "load": "base", "finetune": True, "log_dir": "logs"}
    keys |= {"seq_length": 192, "train_batch_size": 1, "train_iters": 1, "eval_iters": 0, "precision": "fp32"}
    keys |= {"optimizer": {"type": "Adam", "params": {"lr": 1e-5}}}
    options = [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
    command("train", "base/config.yml", *options)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    loss, count = summed_loss(lambda ids: model(ids).logits, encoded)
    assert series("logs") == pytest.approx([loss / count], rel=1e-5)
