"""The LLVM IR of one stage, for a given target. `table.py` and `stage.py` are the way in."""
