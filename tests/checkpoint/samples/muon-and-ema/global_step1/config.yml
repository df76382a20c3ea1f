# What ran, overrides included. `megatron-lite train` on this file goes on from this step, wherever the folder is.
# To change keys, use --set, or name this file under `extends` in another. For a branch, set `save`.
saved_checkpoint:
  version: 1
  tokenizer: tokenizer
  step: 1
  log_dir: logs
  working_dir: .
num_layers: 1
hidden_size: 4
num_attention_heads: 1
seq_length: 8
pos_emb: rotary
rotary_pct: 1.0
optimizer:
  type: Muon
  params:
    lr: 0.01
ema_decay: 0.75
lr_decay_style: constant
warmup: 0
train_batch_size: 2
train_iters: 2
eval_iters: 0
data_path: corpus.jsonl
split: '1'
checkpoint_factor: 1
padded_vocab_size: 512
tokenizer_type: CharLevelTokenizer
eod_token: <|endoftext|>
