"""The networkx form of a step, which frontends hand over and callers may edit. docs/library.md describes it."""
