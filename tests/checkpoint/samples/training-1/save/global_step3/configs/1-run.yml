num_layers: 2
hidden_size: 4
num_attention_heads: 1
attention_config: [mamba, global]
pos_emb: rotary
seq_length: 8
padded_vocab_size: 512
init_method_std: 0.3
mamba_inner_func_fusion: true

tokenizer_type: CharLevelTokenizer
data_path: corpus.jsonl
split: 1,0,0

optimizer: {type: Adam, params: {lr: 0.05, betas: [0.9, 0.95], eps: 1.0e-3}}
lr_decay_style: cosine
train_micro_batch_size_per_gpu: 2
train_iters: 6
eval_iters: 0

save: save
load: save
checkpoint_factor: 3
