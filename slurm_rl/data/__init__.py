"""From prompt files to token ids, in a repeatable order."""
