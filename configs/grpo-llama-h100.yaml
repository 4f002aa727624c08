# Llama-3.1-8B-Instruct on two nodes of 8 H100s: one trains, the other holds 8 replicas.
extends: base/grpo.yaml
launcher: slurm
steps: 500
model: {name: meta-llama/Llama-3.1-8B-Instruct, max_seq_len: 4096}
data:
  train: nvidia/OpenMathInstruct-2
  train_split: train_1M
  prompt_template: "Work through this problem one step at a time, and put the final answer in \\boxed{}.\n\n{prompt}"
rollout: {prompts_per_step: 64, samples_per_prompt: 32}
algorithm: {mismatch: plain}
trainer: {nodes: 1, precision: bf16, batch_size: 512, lr: 5e-7, warmup_steps: 2, recompute_activations: true}
generator: {nodes: 1, precision: bf16}
checkpoint: {every: 50}
