"""From a graph to stages, and the arithmetic that every back end needs to run them."""
