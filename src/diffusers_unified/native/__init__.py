"""Our C extension for CPUs: matmuls of a few rows, straight from packed weights. It is optional."""
