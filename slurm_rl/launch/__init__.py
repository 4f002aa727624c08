"""From a config to a queued job. Runs on a login node, without torch."""
