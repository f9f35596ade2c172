"""One folder for each backend. Its __init__.py holds the descriptor, and imports no framework."""
