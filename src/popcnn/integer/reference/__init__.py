"""Integer training in plain NumPy, layer by layer: the oracle for the compiled steps."""
