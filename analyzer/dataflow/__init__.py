"""The networkx form of a step, which frontends hand over and callers may edit. docs/graphs.md describes it."""
