"""Opens what a user gives, such as a path, a model or a graph, as a Source."""
