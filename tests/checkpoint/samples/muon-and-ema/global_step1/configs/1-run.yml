num_layers: 1
hidden_size: 4
num_attention_heads: 1
seq_length: 8
pos_emb: rotary
rotary_pct: 1.0
tokenizer_type: CharLevelTokenizer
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
save: saved
log_dir: logs
checkpoint_factor: 1
