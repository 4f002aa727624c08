# From each model's config.json, so that it can be planned without the hub. A key matches a repository's whole name.
Llama-3.1-8B(-Instruct)?:
  {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 14336, num_attention_heads: 32,
   num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072}
Qwen3-32B:
  {model_type: qwen3, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 25600, num_attention_heads: 64,
   num_key_value_heads: 8, head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960}
Qwen3-30B-A3B:
  {model_type: qwen3_moe, num_hidden_layers: 48, hidden_size: 2048, num_attention_heads: 32, num_key_value_heads: 4,
   head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960, num_experts: 128, num_experts_per_tok: 8,
   moe_intermediate_size: 768}
Qwen3-235B-A22B:
  {model_type: qwen3_moe, num_hidden_layers: 94, hidden_size: 4096, num_attention_heads: 64, num_key_value_heads: 4,
   head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960, num_experts: 128, num_experts_per_tok: 8,
   moe_intermediate_size: 1536}
DeepSeek-V3(-0324)?:
  {model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168, intermediate_size: 18432,
   num_attention_heads: 128, num_key_value_heads: 128, vocab_size: 129280, max_position_embeddings: 163840,
   q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
   n_routed_experts: 256, num_experts_per_tok: 8, n_shared_experts: 1, n_group: 8, topk_group: 4,
   moe_intermediate_size: 2048, first_k_dense_replace: 3, norm_topk_prob: true, routed_scaling_factor: 2.5}
Qwen3.5-397B-A17B:
  model_type: qwen3_5_moe
  text_config:
    {num_hidden_layers: 60, hidden_size: 4096, num_attention_heads: 32, num_key_value_heads: 2, head_dim: 256,
     vocab_size: 248320, max_position_embeddings: 262144, linear_num_key_heads: 16, linear_num_value_heads: 64,
     linear_key_head_dim: 128, linear_value_head_dim: 128, linear_conv_kernel_dim: 4, num_experts: 512,
     num_experts_per_tok: 10, moe_intermediate_size: 1024, shared_expert_intermediate_size: 1024,
     layer_types: [&l linear_attention, *l, *l, &f full_attention, *l, *l, *l, *f, *l, *l, *l, *f, *l, *l, *l, *f,
       *l, *l, *l, *f, *l, *l, *l, *f, *l, *l, *l, *f, *l, *l, *l, *f, *l, *l, *l, *f, *l, *l, *l, *f,
       *l, *l, *l, *f, *l, *l, *l, *f, *l, *l, *l, *f, *l, *l, *l, *f, *l, *l, *l, *f]}
Mixtral-8x7B(-Instruct)?-v0.1:
  {model_type: mixtral, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 14336, num_attention_heads: 32,
   num_key_value_heads: 8, vocab_size: 32000, max_position_embeddings: 32768, num_local_experts: 8,
   num_experts_per_tok: 2}
SmolLM3-3B(-Base)?:
  {model_type: smollm3, num_hidden_layers: 36, hidden_size: 2048, intermediate_size: 11008, num_attention_heads: 16,
   num_key_value_heads: 4, vocab_size: 128256, max_position_embeddings: 65536}
Olmo-3-7B-(Instruct|Think):
  {model_type: olmo3, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 11008, num_attention_heads: 32,
   vocab_size: 100278, max_position_embeddings: 65536, sliding_window: 4096}
GLM-4.5-Air:
  {model_type: glm4_moe, num_hidden_layers: 46, hidden_size: 4096, intermediate_size: 10944, num_attention_heads: 96,
   num_key_value_heads: 8, head_dim: 128, attention_bias: true, vocab_size: 151552, max_position_embeddings: 131072,
   n_routed_experts: 128, num_experts_per_tok: 8, n_shared_experts: 1, n_group: 1, topk_group: 1,
   moe_intermediate_size: 1408, first_k_dense_replace: 1, norm_topk_prob: true, routed_scaling_factor: 1.0}
Kimi-K2-(Base|Instruct):
  {model_type: kimi_k2, num_hidden_layers: 61, hidden_size: 7168, intermediate_size: 18432, num_attention_heads: 64,
   vocab_size: 163840, max_position_embeddings: 131072, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128,
   qk_rope_head_dim: 64, v_head_dim: 128, n_routed_experts: 384, num_experts_per_tok: 8, n_shared_experts: 1,
   n_group: 1, topk_group: 1, moe_intermediate_size: 2048, first_k_dense_replace: 1, norm_topk_prob: true,
   routed_scaling_factor: 2.827}
gpt-oss-20b: &gpt-oss
  {model_type: gpt_oss, num_hidden_layers: 24, hidden_size: 2880, intermediate_size: 2880, num_attention_heads: 64,
   num_key_value_heads: 8, vocab_size: 201088, max_position_embeddings: 131072, num_local_experts: 32,
   num_experts_per_tok: 4, sliding_window: 128,
   rope_scaling: {rope_type: yarn, factor: 32.0, original_max_position_embeddings: 4096, truncate: false}}
gpt-oss-120b: {<<: *gpt-oss, num_hidden_layers: 36, num_local_experts: 128}
NVIDIA-Nemotron-3-Nano-30B-A3B(-Base)?-BF16:
  {model_type: nemotron_h, hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME,
   hidden_size: 2688, intermediate_size: 1856, num_attention_heads: 32, num_key_value_heads: 2, vocab_size: 131072,
   max_position_embeddings: 262144, mlp_hidden_act: relu2, mamba_num_heads: 64, mamba_head_dim: 64, n_groups: 8,
   ssm_state_size: 128, conv_kernel: 4, n_routed_experts: 128, num_experts_per_tok: 6, n_group: 1, topk_group: 1,
   moe_intermediate_size: 1856, moe_shared_expert_intermediate_size: 3712, norm_topk_prob: true,
   routed_scaling_factor: 2.5}
gemma-4-31B(-it)?:
  model_type: gemma4
  text_config: &gemma
    {num_hidden_layers: 60, hidden_size: 5376, intermediate_size: 21504, num_attention_heads: 32, head_dim: 256,
     num_key_value_heads: 16, num_global_key_value_heads: 4, attention_k_eq_v: true, hidden_size_per_layer_input: 0,
     vocab_size: 262144, max_position_embeddings: 262144, sliding_window: 1024, hidden_activation: gelu_pytorch_tanh,
     rope_parameters: {sliding_attention: {rope_type: default},
       full_attention: {rope_type: proportional, rope_theta: 1000000.0, partial_rotary_factor: 0.25}}}
gemma-4-26B-A4B(-it)?:
  model_type: gemma4
  text_config:
    {<<: *gemma, num_hidden_layers: 30, hidden_size: 2816, intermediate_size: 2112, num_attention_heads: 16,
     num_key_value_heads: 8, num_global_key_value_heads: 2, enable_moe_block: true, num_experts: 128,
     top_k_experts: 8, moe_intermediate_size: 704}
gemma-4-12B(-it)?:
  model_type: gemma4_unified
  text_config:
    {<<: *gemma, num_hidden_layers: 48, hidden_size: 3840, intermediate_size: 15360, num_attention_heads: 16,
     num_key_value_heads: 8, num_global_key_value_heads: 1}
gemma-4-E2B(-it)?:
  model_type: gemma4
  text_config:
    {<<: *gemma, num_hidden_layers: 35, hidden_size: 1536, intermediate_size: 6144, num_attention_heads: 8,
     num_key_value_heads: 1, attention_k_eq_v: false, max_position_embeddings: 131072, sliding_window: 512,
     hidden_size_per_layer_input: 256, vocab_size_per_layer_input: 262144, num_kv_shared_layers: 20,
     use_double_wide_mlp: true,
     layer_types: [&s sliding_attention, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f,
       *s, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f]}
