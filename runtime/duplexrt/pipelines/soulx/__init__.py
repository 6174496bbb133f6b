"""SoulX-Duplug as a Listener."""
