"""All that depends on this machine: its CPU, the kernel cache, loading, memory and threads."""
