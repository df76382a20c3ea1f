# A small hybrid of minGRU and attention, on the demo corpus:
#   megatron-lite train examples/min_gru.yml --plugin examples/min_gru.py
num_layers: 4
hidden_size: 128
num_attention_heads: 4
pos_emb: rotary
attention_config: [min_gru, global, {type: min_gru, min_gru_expansion: 1}, global]
min_gru_expansion: 2
document_masking: true

seq_length: 128
train_batch_size: 8
train_micro_batch_size_per_gpu: 4
train_iters: 100
optimizer: {type: Adam, params: {lr: 3.0e-3}}
lr_decay_style: cosine
eval_iters: 4

save: checkpoints/min_gru
load: checkpoints/min_gru
