"""The models that only Gander uses: its encoders, thinker and talker, and token2wav's flow model and vocoder."""
