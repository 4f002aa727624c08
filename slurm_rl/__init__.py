"""Reinforcement-learning post-training of language models on Slurm."""
