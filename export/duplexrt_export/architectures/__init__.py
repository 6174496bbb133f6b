"""Network architectures, described once for all targets."""
