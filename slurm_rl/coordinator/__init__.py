"""The RL loop: prompts, episodes, rewards, advantages, batch."""
