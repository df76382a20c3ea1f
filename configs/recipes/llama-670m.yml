# A 670M Llama that goes on from a base model's attention. The original ran on 2 H200s. See docs/recipes.md.
# By `plan`, it fits 1 x 80 GB (H100).
num_layers: 28
hidden_size: 1536
num_attention_heads: 16
num_kv_heads: 8
attention_config: [[[flash], all]]
seq_length: 4096
pos_emb: rotary
rotary_emb_base: 50000
norm: rmsnorm
rms_norm_epsilon: 1e-6
activation: swiglu
ffn_hidden_size: 3072
use_bias_in_attn_linear: false
use_bias_in_mlp: false
padded_vocab_size: 49152
init_method: normal
output_layer_init_method: normal
init_method_std: 0.02

# The base model has the same body and a smaller vocabulary. All but its attention is drawn anew.
load: checkpoints/llama-670m-base
finetune: true
reinitialize: ["embedding.*", "*.mlp.*", "*norm.weight"]

# Parquet or JSON Lines, with packed rows of 4,096 ids in `input_ids`.
train_data_paths: [data/llama-670m/train]
valid_data_paths: [data/llama-670m/validation]
pack_impl: prepacked
vocab_file: HuggingFaceTB/SmolLM2-135M # 49,152 ids, of which 0 ends a document; name the one that made your rows
masked_target_ids: [0]

optimizer: {type: Adam, params: {lr: 5e-4, betas: [0.9, 0.95], eps: 1e-8}}
weight_decay: 0.1
no_weight_decay: [embedding]
gradient_clipping: 1.0
lr_decay_style: cosine
warmup_iters: 1000
min_lr: 0
train_batch_size: 128
train_micro_batch_size_per_gpu: 8 # the original's 16 needs an H200, and is the same run
train_iters: 10000

precision: bfloat16
pure_bf16: true
zero_optimization: {stage: 1}

save: checkpoints/llama-670m
checkpoint_factor: 5000
eval_interval: 1000
eval_iters: 10

stage_name: continual-pretraining
track_energy: true
