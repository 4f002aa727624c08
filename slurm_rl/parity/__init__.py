"""What `check --model` runs: a tiny copy of an architecture in the real trainer, against the same in transformers."""
