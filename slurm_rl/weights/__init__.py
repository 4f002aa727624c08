"""The plan by which weights move from the trainer to the replicas, and the link that carries them."""
