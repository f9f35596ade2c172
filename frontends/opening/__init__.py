"""From what a user gives to the source that reads it."""
