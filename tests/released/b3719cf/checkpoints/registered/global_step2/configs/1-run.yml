attention_config:
- gated_shift
- global
- squared_relu
data_path: corpus.jsonl
eval_iters: 0
extra_save_iters:
- 0
- 2
gradient_clipping: 0.25
head_size: 4
hidden_size: 4
init_method_std: 0.3
load: registered
log_dir: logs/registered
lr_decay_style: cosine
num_attention_heads: 2
num_layers: 3
optimizer:
  params:
    betas:
    - 0.9
    - 0.95
    eps: 0.001
    lr: 0.05
  type: Adam
pos_emb: alibi
save: registered
seq_length: 8
split: 8,1,1
tokenizer_type: CharLevelTokenizer
train_batch_size: 4
train_iters: 5
train_micro_batch_size_per_gpu: 2
