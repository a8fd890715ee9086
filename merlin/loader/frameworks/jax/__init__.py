"""JAX's arrays, shardings and pytrees."""
