"""Readers of other tools' model formats. Each gives a `Network`."""
