"""vLLM's server, with a guard in front and a weight receiver inside."""
