# open_lm's 7B model at 20 tokens per parameter. The original ran on 64 GPUs. See docs/recipes.md.
# By `plan`, it fits 8 x 80 GB (H100).
num_layers: 32
hidden_size: 4096
num_attention_heads: 32
attention_config: [[[flash], all]]
seq_length: 2048
pos_emb: rotary
norm: layernorm
qk_norm: full
activation: swiglu
ffn_hidden_size: 11008
use_bias_in_norms: false
use_bias_in_attn_linear: false
use_bias_in_mlp: false
no_weight_tying: true
padded_vocab_size: 50432
init_method: fan_in_normal
output_layer_init_method: depth_scaled_fan_in_normal
init_truncation: 3

# Tar shards of rows of 2,049 ids, which open_lm has packed and shuffled.
train_data_paths: [data/open-lm/manifest.jsonl]
pack_impl: prepacked
vocab_file: EleutherAI/pythia-160m # the GPT-NeoX-20B tokenizer
seed: 124

z_loss: 1e-4
log_logit_mean: true
optimizer: {type: Adam, params: {lr: 3e-4, betas: [0.9, 0.95], eps: 1e-8}}
weight_decay: 0.33
no_weight_decay: []
gradient_clipping: 1.0
lr_decay_style: cosine
warmup_iters: 5000
min_lr: 3e-5
train_batch_size: 2048
train_micro_batch_size_per_gpu: 2
train_iters: 32851 # 20 tokens per parameter

precision: bfloat16
zero_optimization: {stage: 1}

# A checkpoint after each tenth of the run replaces the one before. For a remote copy, add s3_path.
save: checkpoints/open-lm-7b
load: checkpoints/open-lm-7b
checkpoint_factor: 3285
keep_last_n_checkpoints: 1
eval_iters: 0
