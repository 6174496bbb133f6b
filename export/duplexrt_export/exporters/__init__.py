"""One exporter for each model of a bundle."""
