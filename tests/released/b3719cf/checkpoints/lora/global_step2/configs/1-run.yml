activation: geglu
attention_config:
- mamba
- mla
- mamba2
- flash
data_path: corpus.jsonl
eval_iters: 0
extra_save_iters:
- 0
- 2
ffn_hidden_size: 6
finetune: true
gradient_clipping: 0.25
head_size: 4
hidden_size: 4
init_method_std: 0.3
kv_lora_rank: 4
load: hybrid
log_dir: logs/lora
lora:
  alpha: 4
  dropout: 0.1
  rank: 2
  targets:
  - query
  - key
  - value
  - projection
  - mlp
  - head
  - mamba
lr_decay_style: cosine
mamba2_chunk_size: 4
mamba2_groups: 2
mamba2_head_size: 2
mamba2_state_size: 4
mamba_inner_func_fusion: true
mamba_state_size: 4
no_weight_tying: true
norm: rmsnorm
num_attention_heads: 2
num_layers: 4
optimizer:
  params:
    betas:
    - 0.9
    - 0.95
    eps: 0.001
    lr: 0.05
  type: Adam
pos_emb: rotary
q_lora_rank: 4
qk_rope_head_size: 2
save: lora
seq_length: 8
split: 8,1,1
tokenizer_type: CharLevelTokenizer
train_batch_size: 4
train_iters: 5
train_micro_batch_size_per_gpu: 2
