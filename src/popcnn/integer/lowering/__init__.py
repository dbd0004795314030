"""The reference's formulas as a program, with 32 bits for each element wherever they are enough."""
