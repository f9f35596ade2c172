"""Reads files as people save them, and tells their formats by their first bytes."""
