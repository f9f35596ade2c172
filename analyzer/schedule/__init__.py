"""Runs a planned graph on paper, and records what is alive at each op."""
