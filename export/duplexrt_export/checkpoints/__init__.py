"""Locates, downloads and reads checkpoints."""
