# A 256M vision model learns to count circles. `python draw.py` makes the data.
extends: base/grpo
name: count-shapes
launcher: local
steps: 20
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, max_seq_len: 128}
data:
  train: train.jsonl
  validation: validation.jsonl
  sources: {shuffled: {validation: shuffled.jsonl}}
  max_image_tokens: 64
env: {name: reward.py:score}
rollout: {prompts_per_step: 24, samples_per_prompt: 8, max_new_tokens: 6}
validation: {every: 20}
algorithm: {kl_coef: 0}
trainer: {lr: 5e-6}
