import pytest

from megatron_lite.launch.supervise.ending import tell
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice, notices_so_far
from megatron_lite.utils.redaction import redact


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("open-sesame was refused", "<hidden> was refused"),
        (f"AKIA{'X' * 16} with Signature=123", "<hidden> with Signature=<hidden>"),
        ("at https://me:p@ss@host/a?sig=abc&e=1: gone", "at https://<hidden>@host/a?<hidden>: gone"),
        ("https://t0ken@github.com/a", "https://<hidden>@github.com/a"),
        ("retries exceeded with url: /a?X-Amz=1 (why)", "retries exceeded with url: /a?<hidden> (why)"),
        ("--export=ALL,HF_TOKEN=abc,A=1", "--export=ALL,HF_TOKEN=<hidden>,A=1"),
        ("--export=MY_KEY=abc --api-key='abc'", "--export=MY_KEY=<hidden> --api-key='<hidden>'"),
        ("{'OPENAI_APIKEY': 'abc'}", "{'OPENAI_APIKEY': '<hidden>'}"),
        (f"Bearer abcdefgh.1 hf_{'a' * 34} the key {'1' * 40}", "Bearer <hidden> <hidden> the key <hidden>"),
    ],
)
def test_credentials_are_hidden_in_every_kind_of_message(monkeypatch, capsys, text, shown):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "open-sesame")
    notice(text)
    tell(text)
    assert capsys.readouterr().err == f"notice: {shown}\n{shown}\n"
    assert [*notices_so_far(), str(DataError(text)), redact(shown)] == [shown] * 3


@pytest.mark.parametrize(
    "text",
    [
        "--set jsonl_key=text --set train_tokens=5 --set KEY=VALUE sorted(x, key=len)",
        "s3://bucket/shard-??.bin sftp://me@host/runs hf://datasets/a/b@main http://localhost:9/a",
        f"hub/snapshots/{'a' * 40}/tokenizer.json runs/sk-a-long-name-of-a-run-on-slovak-text",
        "TOKENIZERS_PARALLELISM=false hf_tokenizer=a. Did you mean x=1?",
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text
