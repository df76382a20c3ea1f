attention_config:
- mamba
- mamba2
data_path: corpus.jsonl
eval_iters: 0
extra_save_iters:
- 0
- 2
gradient_clipping: 0.25
head_size: 4
hidden_dropout: 0.1
hidden_size: 4
init_method_std: 0.3
load: mamba
log_dir: logs/mamba
lr_decay_style: cosine
mamba2_chunk_size: 4
mamba2_groups: 2
mamba2_head_size: 2
mamba2_state_size: 4
mamba_inner_func_fusion: true
mamba_state_size: 4
mamba_use_bias_in_linears: true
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
output_layer_init_method: single_residual_scaled_normal
pos_emb: none
save: mamba
seq_length: 8
split: 8,1,1
tokenizer_type: CharLevelTokenizer
train_batch_size: 4
train_iters: 5
train_micro_batch_size_per_gpu: 2
