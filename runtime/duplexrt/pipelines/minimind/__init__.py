"""MiniMind-O as a Responder, and its VAD-based endpointing rule as a Listener."""
