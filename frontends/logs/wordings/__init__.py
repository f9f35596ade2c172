"""How each runtime words a failed allocation. A finder takes the log as one line."""
