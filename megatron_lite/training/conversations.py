"""What a run does differently once its data turns out to be conversations."""

from megatron_lite.config import NeoXArgs
from megatron_lite.config.data import SPLITS
from megatron_lite.data import Corpus, Tokenizer
from megatron_lite.data.chat.sources import holds_conversations
from megatron_lite.data.chat.template import ChatTemplate
from megatron_lite.utils.notices import notice


def with_conversations(args: NeoXArgs, corpus: Corpus, tokenizer: Tokenizer, world_size: int) -> NeoXArgs:
    """Turns `document_masking` on unless it is set, and has the run's checkpoints stop at the end of a turn."""
    if corpus.trains_on_conversations or args.tokenizer.chat_template or args.evaluation.eval_apply_chat_template:
        ChatTemplate(tokenizer).stop_at_turn_ends()
    if corpus.needs_masking("train") and not args.is_set("document_masking"):
        args = args.with_keys(document_masking=True)
        args.check_trainable(world_size)
    if not args.loss.document_masking and any(map(corpus.needs_masking, SPLITS)):
        notice("document_masking is off, so each conversation sees those before it in its row. Set it to true")
    return args


def with_expected_masking(args: NeoXArgs) -> NeoXArgs:
    """`document_masking` as `with_conversations` will have it, for a plan, which does not open the data."""
    data = args.data
    if args.is_set("document_masking") or args.loss.examples:
        return args
    paths = filter(None, (data.data_path, *data.paths("train")))
    joins = data.pack_impl in ("packed", "pack_until_overflow")
    if data.pack_impl == "best_fit" or (joins and any(holds_conversations(each, data) for each in paths)):
        return args.with_keys(document_masking=True)
    return args
