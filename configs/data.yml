# Add this to a model's config, with your own paths.
# data_path is the prefix of a .bin/.idx pair from `preprocess`, or raw JSONL or text, which is tokenised once.
data_path: data/corpus_text_document
split: 969,30,1
tokenizer_type: HFTokenizer
vocab_file: EleutherAI/pythia-160m # a tokenizer.json, a folder, or a hub name

# The split's validation reads new samples each time. These sets are scored on the same tokens, so their curves compare.
# valid_sets: {web: data/web-valid.jsonl, code: data/code-valid.jsonl}
# valid_tokens: 1_000_000 # from the start of each; by default all

save: checkpoints
load: checkpoints
