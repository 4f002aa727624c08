"""Starts a job's programs, watches them, and ends them together."""
