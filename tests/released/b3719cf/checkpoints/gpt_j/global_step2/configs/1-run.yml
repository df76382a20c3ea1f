attention_config:
- global
- mla
data_path: corpus.jsonl
eval_iters: 0
extra_save_iters:
- 0
- 2
gpt_j_residual: true
gpt_j_tied: true
gradient_clipping: 0.25
head_size: 4
hidden_dropout: 0.1
hidden_size: 4
init_method_std: 0.3
kv_lora_rank: 4
load: gpt_j
log_dir: logs/gpt_j
lr_decay_style: cosine
num_attention_heads: 2
num_layers: 2
optimizer:
  params:
    lr: 0.5
    momentum: 0.9
  type: sgd
pos_emb: rotary
qk_rope_head_size: 2
save: gpt_j
seq_length: 8
split: 8,1,1
tokenizer_type: CharLevelTokenizer
train_batch_size: 4
train_iters: 5
train_micro_batch_size_per_gpu: 2
