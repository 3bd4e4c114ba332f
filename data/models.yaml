# The shapes of the models that shipped configs name, so that --dry-run can estimate memory without the Hub.
Qwen/Qwen3-8B-Base: &qwen3-8b
  {model_type: qwen3, vocab_size: 151936, hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 36,
   num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128}
Qwen/Qwen3-8B: *qwen3-8b
Qwen/Qwen3-14B-Base:
  {model_type: qwen3, vocab_size: 151936, hidden_size: 5120, intermediate_size: 17408, num_hidden_layers: 40,
   num_attention_heads: 40, num_key_value_heads: 8, head_dim: 128}
Qwen/Qwen2.5-Coder-1.5B-Instruct:
  {model_type: qwen2, vocab_size: 151936, hidden_size: 1536, intermediate_size: 8960, num_hidden_layers: 28,
   num_attention_heads: 12, num_key_value_heads: 2, tie_word_embeddings: true}
