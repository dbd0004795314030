"""A step as integer kernels, which both back ends translate."""
