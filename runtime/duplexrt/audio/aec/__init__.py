"""Acoustic echo cancellation (AEC). The far end is the playback signal, and the near end is the microphone."""
