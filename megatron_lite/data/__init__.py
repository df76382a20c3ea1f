"""Tokenizers, token files, and the order in which samples are read."""

from megatron_lite.data.corpus import Corpus, open_corpus
from megatron_lite.data.fixed_set import FixedSet
from megatron_lite.data.samples import IGNORED, Rows
from megatron_lite.data.stream import SampleStream
from megatron_lite.data.tokenizers import Tokenizer, load_tokenizer

__all__ = ["IGNORED", "Corpus", "FixedSet", "Rows", "SampleStream", "Tokenizer", "load_tokenizer", "open_corpus"]
