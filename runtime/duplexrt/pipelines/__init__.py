"""The model families, one package each, and the registry and loader that turn a bundle into one of them."""
