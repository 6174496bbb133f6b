"""Gander, a full-duplex model that decides each second whether to listen or speak, as a Listener and a Responder."""
