"""Turns float layers into int8. Unlike the other transforms, it changes the answers."""
