"""Task management: delegates long work to a remote brain while the conversation continues. See docs/brain.md."""
