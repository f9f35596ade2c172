"""JAX functions as dataflow graphs, from their jaxprs. Only the modules inside import JAX."""
