"""A small binary network for Fashion-MNIST. `python -m popcnn.demo` runs it."""
