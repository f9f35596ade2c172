"""Replays every recorded measurement, and fails when a prediction has moved. See gate.py."""
