"""Integer training in plain NumPy, layer by layer: the oracle for the compiled steps.

It shares no arithmetic with `lowering/`, so that each checks the other.
"""
