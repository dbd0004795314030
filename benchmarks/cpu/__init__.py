"""Whole networks and single layers on the CPU, beside the engines in `cpu_peers`."""
