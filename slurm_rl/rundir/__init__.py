"""Every path and file format of a run."""
