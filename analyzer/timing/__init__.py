"""Rough times of ops, with which advice ranks its changes."""
