# Meta Lingua's "1B" baseline, which has 1.7B parameters. The original ran on 4 GPUs. See docs/recipes.md.
# By `plan`, it fits 4 x 80 GB (H100), or 1 x 140 GB (H200).
num_layers: 25
hidden_size: 2048
num_attention_heads: 16
attention_config: [[[flash], all]]
seq_length: 4096
pos_emb: rotary
rotary_pairing: adjacent
norm: rmsnorm
rms_norm_epsilon: 1e-5
activation: swiglu
ffn_hidden_size: 5632
use_bias_in_attn_linear: false
use_bias_in_mlp: false
no_weight_tying: true
padded_vocab_size: 100512
init_method: fan_in_normal
output_layer_init_method: fan_in_normal
init_truncation: 3

# Raw text, tokenised on first use. Add sources to these lists, with train_data_weights.
train_data_paths: ["data/lingua/*.chunk.*.jsonl"]
valid_data_paths: ["data/lingua/*.val.jsonl"]
tokenizer_type: TiktokenTokenizer
vocab_file: data/lingua/cl100k_base.tiktoken
prepend_bos: true
append_eod: true

optimizer: {type: Adam, params: {lr: 3e-3, betas: [0.9, 0.95], eps: 1e-8}}
weight_decay: 0.033
no_weight_decay: []
gradient_clipping: 1.0
lr_decay_style: cosine
warmup_iters: 5000
min_lr: 3e-9
train_batch_size: 64
train_micro_batch_size_per_gpu: 8
train_iters: 60000

precision: bfloat16
fp32_allreduce: true
zero_optimization: {stage: 2}
gc_interval: 1000

# Steps 55,000, 57,500 and 60,000 remain.
save: checkpoints/lingua-1b
load: checkpoints/lingua-1b
checkpoint_factor: 2500
keep_last_n_checkpoints: 3

# Validation and the tasks run once, at the end.
eval_interval: 100%
eval_tasks:
  [hellaswag, boolq, piqa, social_iqa, winogrande, openbookqa, arc_easy, arc_challenge, race, commonsense_qa, copa]
