# Mistral-7B for a new language, first stage: train only the embeddings that swap-tokenizer has made.
# adapt-7b.yml follows it. See docs/adaptation.md.
# By `plan`, it fits 1 x 40 GB (A100-40GB).
num_layers: 32
hidden_size: 4096
num_attention_heads: 32
num_kv_heads: 8
attention_config: [[[flash], all]]
sliding_window_width: 4095 # and the query itself
seq_length: 4096
pos_emb: rotary
rotary_emb_base: 10000
norm: rmsnorm
rms_norm_epsilon: 1e-5
activation: swiglu
ffn_hidden_size: 14336
use_bias_in_attn_linear: false
use_bias_in_mlp: false
no_weight_tying: true
padded_vocab_size: 32768

# Raw text, or headerless token files such as data/adapt-7b/train.bin. A document begins with BOS and has no EOS.
train_data_paths: [data/adapt-7b/train]
valid_data_paths: [data/adapt-7b/validation]
vocab_file: tokenizers/adapt-7b
prepend_bos: true
append_eod: false
pack_impl: pack_until_overflow
document_masking: true

train_batch_size: 256
train_micro_batch_size_per_gpu: 1
weight_decay: 0.05
no_weight_decay: []
gradient_clipping: 1.0
precision: bfloat16
pure_bf16: true
zero_optimization: {stage: 2}

load: checkpoints/adapt-7b-swapped
finetune: true
train_only_embeddings: true
save: checkpoints/adapt-7b-embeddings

train_iters: 100
optimizer: {type: Adam, params: {lr: 4e-4, betas: [0.9, 0.95], eps: 1e-8}}
lr_decay_style: infinite
warmup_iters: 10
lr_cooldown_iters: 60%
lr_plateau: 2e-4
lr_anneal_iters: 14%
min_lr: 1e-5

eval_interval: 50
eval_iters: 4
eval_at_start: true
