"""The device's clients for the two types of brain: an OpenAI-compatible endpoint and a `duplexrt brain` host."""
