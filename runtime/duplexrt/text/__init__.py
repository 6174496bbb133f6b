"""Text processing for TTS: clause splitting, normalization and phonemization."""
