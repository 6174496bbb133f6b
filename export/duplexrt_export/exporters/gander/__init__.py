"""Exports Gander: MiniCPM-o 4.5 with its own thinker and talker, and token2wav."""
