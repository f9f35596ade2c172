"""Runs a user's script or notebook in a process of its own, harmlessly, and records each step that it would run."""
