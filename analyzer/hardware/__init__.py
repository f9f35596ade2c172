"""Devices, and the cards that are known by name."""
