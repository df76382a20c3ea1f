hidden_size: 4
