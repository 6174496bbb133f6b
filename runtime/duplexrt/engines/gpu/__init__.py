"""The GPU engine and its two backends. Device memory is held as CuPy arrays."""
