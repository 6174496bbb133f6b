"""Audio input and output: sound devices, files, resampling and acoustic echo cancellation."""
