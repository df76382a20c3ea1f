data_path: corpus.jsonl
eval_iters: 0
extra_save_iters:
- 0
- 2
gpt_j_residual: true
gradient_clipping: 0.25
head_size: 4
hidden_dropout: 0.1
hidden_size: 4
init_method: small_init
init_method_std: 0.3
load: pythia
log_dir: logs/pythia
lr_decay_style: cosine
num_attention_heads: 2
num_layers: 2
optimizer:
  params:
    betas:
    - 0.9
    - 0.95
    eps: 0.001
    lr: 0.05
  type: Adam
output_layer_init_method: wang_init
pos_emb: rotary
qk_norm: full
rotary_pct: 0.5
save: pythia
seq_length: 8
split: 8,1,1
tokenizer_type: CharLevelTokenizer
train_batch_size: 4
train_iters: 5
train_micro_batch_size_per_gpu: 2
