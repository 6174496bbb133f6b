"""A toy model family, which repeats each turn. docs/adding-a-family.md describes it."""
