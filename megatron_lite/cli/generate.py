"""Continue a prompt with a checkpoint's model, and print the continuation.

Decoding is greedy unless a temperature, top-k or top-p is given. Several prompts run as a batch, and each gives a line
of JSON. With --chat a prompt is a user's message, and without one the conversation is read from the terminal.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_lite.cli.checkpoint_options import add_checkpoint_arguments, check_writable, checkpoint_config, show
from megatron_lite.cli.options import positive_integer
from megatron_lite.config import NeoXArgs
from megatron_lite.config.conditions import inert_keys
from megatron_lite.inference.prompts import read_prompts, typed_prompts
from megatron_lite.utils.errors import ConfigError, UserError
from megatron_lite.utils.files import write_text_atomically
from megatron_lite.utils.inert_keys import point_out_inert_keys
from megatron_lite.utils.notices import is_first_rank, notice, say

if TYPE_CHECKING:
    from megatron_lite.inference.loading import Loaded
    from megatron_lite.inference.text import Sample

_REPLY_TOKENS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="repeatable; by default, a new document")
    parser.add_argument(
        "--max-tokens",
        type=positive_integer,
        metavar="N",
        help="the most new tokens (default: 64, or 1024 with --chat)",
    )
    parser.add_argument("--chat", action="store_true", help="answer as the assistant, through the chat template")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt of --chat")
    parser.add_argument("--chat-template", metavar="NAME", help="for --chat, in place of the checkpoint's template")
    parser.add_argument("--temperature", type=float, metavar="T")
    parser.add_argument("--top-k", type=int, metavar="K")
    parser.add_argument("--top-p", type=float, metavar="P")
    parser.add_argument("--seed", type=int, help="fixes the sampling (default: 1234)")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.chat and (arguments.system, arguments.chat_template) != (None, None):
        raise UserError("--system and --chat-template are for a conversation. Add --chat")
    flags = {key: getattr(arguments, key) for key in ("temperature", "top_k", "top_p", "seed", "chat_template")}
    args = checkpoint_config(arguments, {"recompute"}, maximum_tokens=arguments.max_tokens, **flags)

    from megatron_lite.inference.loading import load

    loaded, prompts = load(args), arguments.prompt or [""]
    _point_out_own_sampling(loaded, args)
    if arguments.chat:
        _chat(loaded, arguments.prompt, arguments.system, args)
    elif len(prompts) == 1:
        _show_continuation(loaded, prompts[0], args, args.run.seed)
    else:
        print(_as_json_lines(loaded, prompts, args), end="")


def run_with_config(args: NeoXArgs) -> None:
    """GPT-NeoX's generate.py."""
    if not is_first_rank():
        return
    point_out_inert_keys(inert_keys(args.generation))
    config, prompts = args.generation, [""] * args.generation.num_samples
    if config.source == "input-file":
        if config.sample_input_file is None:
            raise ConfigError("text_gen_type is input-file, but sample_input_file is not set. Name it with -i")
        prompts = read_prompts(Path(config.sample_input_file), config.prompt_end)
    output = Path(config.sample_output_file)
    if config.source != "interactive":
        check_writable(output)
        if config.sample_input_file and output.resolve() == Path(config.sample_input_file).resolve():
            raise ConfigError(f"the samples would overwrite the prompts in {output}. Name another file with -o")

    from megatron_lite.inference.loading import load

    loaded = load(args)
    if config.source == "interactive":
        for number, prompt in enumerate(typed_prompts(config.prompt_end)):
            _show_continuation(loaded, prompt, args, args.run.seed + number)
    else:
        lines = _as_json_lines(loaded, prompts, args)
        write_text_atomically(output, lines)
        say(f"Wrote {len(prompts):,} sample(s) to {output}.")


def _point_out_own_sampling(loaded: "Loaded", args: NeoXArgs) -> None:
    """transformers would follow an imported model's generation config, and so give other text."""
    own = loaded.codec.tokenizer.settings.generation
    defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # transformers'
    if own.get("do_sample") and not any(args.is_set(key) for key in defaults):
        flags = " ".join(f"--{key.replace('_', '-')} {own.get(key, value)}" for key, value in defaults.items())
        notice(f"decoding is greedy. The model's generation config would sample, with {flags}")
    neutral = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "num_beams": 1}
    if unused := [key for key, value in neutral.items() if own.get(key, value) != value]:
        notice(
            f"the model's generation config has {', '.join(unused)}, which transformers applies and `generate` does not"
        )


def _chat(loaded: "Loaded", prompts: list[str] | None, system: str | None, args: NeoXArgs) -> None:
    from megatron_lite.inference.chat import Chat

    if not args.is_set("maximum_tokens"):
        args = args.with_keys(maximum_tokens=_REPLY_TOKENS)
    chat = Chat(loaded, system, args.generation.maximum_tokens)
    if prompts and len(prompts) > 1:
        print(_as_json_lines(loaded, prompts, args, chat.prompt_for), end="")
        return
    for number, question in enumerate(prompts or typed_prompts(args.generation.prompt_end)):
        reply = _show_continuation(loaded, chat.prompt_for(question), args, args.run.seed + number)
        if not reply.continuation.finished and not reply.message:
            notice(f"the reply was cut at {args.generation.maximum_tokens:,} tokens; --max-tokens allows more")
        chat.remember(question, reply.text)


def _show_continuation(loaded: "Loaded", prompt: str | list[int], args: NeoXArgs, seed: int) -> "Sample":
    from megatron_lite.inference.text import complete

    (sample,) = complete(loaded.predictor, loaded.codec, [prompt], args.generation, seed, partial(show, end=""))
    print(flush=True)
    if sample.message:
        notice(sample.message)
    return sample


def _as_json_lines(
    loaded: "Loaded", prompts: list[str], args: NeoXArgs, encode: Callable[[str], str | list[int]] = str
) -> str:
    from megatron_lite.inference.text import complete

    lines = []
    samples = complete(loaded.predictor, loaded.codec, list(map(encode, prompts)), args.generation, args.run.seed)
    for prompt, (text, continuation, message, seconds) in zip(prompts, samples, strict=True):
        record: dict[str, object] = {"context": prompt, "text": text, "length": len(continuation.tokens)}
        record |= {"finished": continuation.finished, "message": message, "duration_seconds": seconds}
        if args.generation.return_logits:
            record["logits"] = [logits.tolist() for logits in continuation.logits]
        lines.append(json.dumps(record) + "\n")
    return "".join(lines)
