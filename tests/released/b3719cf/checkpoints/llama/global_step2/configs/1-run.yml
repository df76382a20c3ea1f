activation: swiglu
data_path: corpus.jsonl
document_masking: true
eval_iters: 0
extra_save_iters:
- 0
- 2
gradient_clipping: 0.25
head_size: 4
hidden_size: 4
init_method_std: 0.3
intermediate_size: 18
load: llama
log_dir: logs/llama
lr_decay_style: cosine
norm: rmsnorm
num_attention_heads: 2
num_kv_heads: 1
num_layers: 2
optimizer:
  params:
    betas:
    - 0.9
    - 0.95
    eps: 0.001
    lr: 0.05
  type: Adam
pos_emb: rotary
qk_norm: head
save: llama
seq_length: 8
sliding_window_width: 3
split: 8,1,1
tokenizer_type: CharLevelTokenizer
train_batch_size: 4
train_iters: 5
train_micro_batch_size_per_gpu: 2
use_bias_in_attn_linear: false
use_bias_in_mlp: false
z_loss: 0.01
