"""Tokenise conversations with a chat template, into GPT-NeoX's token, label and reward files."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.cli.preprocess import add_input_arguments, add_output_arguments, input_names, sole_writer
from megatron_lite.config.data import ChatLoss, TokenizerConfig
from megatron_lite.utils.errors import DataError, UserError
from megatron_lite.utils.notices import notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add_input_arguments(
        add, "fields that hold lists of messages, each into its own outputs (default: messages, or conversation)"
    )
    add("--reward-key", metavar="KEY", help="a field with one number, for PREFIX_<key>_reward_document")
    add("--binary-reward", action="store_true", help="write 1 for a true or positive reward, and else -1")

    add = parser.add_argument_group("tokenizer").add_argument
    add("--tokenizer-path", required=True, help="its file, folder or Hugging Face name, or CharLevelTokenizer")
    add("--chat-template", help="plain, a Jinja file, or a chat model's folder or name (default: the tokenizer's)")
    add("--eod-token", help="the token that follows each conversation (default: the tokenizer's EOS)")
    add("--ftfy", action="store_true", help="repair mojibake with ftfy first")

    add = parser.add_argument_group("labels").add_argument
    add("--generation-role", default="assistant", help="the role whose turns are learned (default: assistant)")
    add("--only-last", action="store_true", help="learn only that role's last turn")
    add("--no-mask", action="store_true", help="learn every token, and write no label file")
    add("--for-rm", action="store_true", help="for a reward model: append two end tokens, and label only the last")

    add_output_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.binary_reward and not arguments.reward_key:
        raise UserError("--binary-reward needs a field to read. Add --reward-key KEY.")
    if arguments.no_mask and (arguments.only_last or arguments.for_rm):
        raise UserError("--no-mask writes no labels, so --only-last and --for-rm cannot go with it. Keep one.")

    from megatron_lite.data.chat.conversation import conversation_key
    from megatron_lite.data.chat.files import NeoXEncoder, write_conversations
    from megatron_lite.data.preprocess import Pace
    from megatron_lite.data.readers import Reading, find_inputs
    from megatron_lite.data.readers.fields import first_fields
    from megatron_lite.data.token_file import bin_and_idx
    from megatron_lite.data.tokenizers import load_tokenizer, read_tokenizer

    inputs = [path for name in input_names(arguments) for path in find_inputs(name)]
    keys = list(dict.fromkeys(arguments.jsonl_keys or [conversation_key(first_fields(inputs)) or "messages"]))
    config = _tokenizer_config(arguments)
    own_end = read_tokenizer(config).settings.named.get("eos_token")  # GPT-NeoX takes it, even beside <|endoftext|>
    tokenizer = load_tokenizer(config.model_copy(update={"eod_token": config.eod_token or own_end}))
    loss: ChatLoss = (
        "all" if arguments.no_mask or arguments.for_rm else "last_turn" if arguments.only_last else "assistant"
    )
    encoder = NeoXEncoder(tokenizer, loss, arguments.generation_role, arguments.ftfy)
    encoder.for_reward_model = arguments.for_rm
    parse = partial(_conversations, keys, arguments.reward_key, arguments.binary_reward)
    reading = Reading([None], tokenizer.vocab_size, tokenizer.eod_id, arguments.skip_bad_records, parse=parse)

    prefix = os.path.expanduser(arguments.output_prefix)
    tokens, labels, rewards = (
        [Path(f"{prefix}_{key}{kind}_document") for key in keys] for kind in ("", "_label", "_reward")
    )
    if len({*tokens, *labels, *rewards}) < 3 * len(keys):
        raise UserError("One of --jsonl-keys is another with _label or _reward, so their files would have one name.")
    outputs = zip(tokens, [None] * len(keys) if arguments.no_mask else labels, strict=True)
    pace = Pace(arguments.workers, arguments.num_docs, arguments.log_interval)
    try:
        with sole_writer(tokens[0], [*tokens, *labels, *rewards]):
            writers = write_conversations(inputs, reading, encoder, outputs, rewards, "The input", pace)
    except OSError as error:
        raise DataError(f"Cannot write {prefix}_*: {error.strerror}. Choose another --output-prefix.") from error
    for output in (*tokens, *labels, *rewards):
        if writer := writers.get(output):
            print(f"{output}: {writer.documents:,} documents, {writer.token_count:,} tokens")
        elif bin_and_idx(output)[1].exists():
            notice(f"{output} is from an earlier run, and may not belong to these tokens")


def _tokenizer_config(arguments: argparse.Namespace) -> TokenizerConfig:
    path = arguments.tokenizer_path
    if not path.strip():
        raise UserError("--tokenizer-path is empty. Name a tokenizer's file or folder, or a Hugging Face model.")
    keys = {"tokenizer_type" if path == "CharLevelTokenizer" else "vocab_file": path}
    keys |= {"chat_template": arguments.chat_template, "eod_token": arguments.eod_token}
    return TokenizerConfig(**{key: value for key, value in keys.items() if value and value.strip()})


def _conversations(keys: list[str], reward_key: str | None, binary: bool, fields: Mapping[str, Any]) -> tuple[Any, ...]:
    from megatron_lite.data.chat.conversation import conversation_of
    from megatron_lite.data.readers.records import BadRecord

    reward = None if reward_key is None else fields.get(reward_key)
    if reward_key is not None:
        if not isinstance(reward, int | float) or not abs(reward) < 1e38:
            found = f"is {reward!r:.40}" if reward_key in fields else "is missing"
            raise BadRecord(f"the reward '{reward_key}' {found}; it must be a number, true or false")
        reward = (1.0 if reward > 0 else -1.0) if binary or isinstance(reward, bool) else float(reward)
    return tuple(replace(conversation_of(fields, key, "prompt"), reward=reward) for key in keys)
