"""Shared by Listeners: streaming ASR, endpointing, barge-in classification and speaker gating."""
