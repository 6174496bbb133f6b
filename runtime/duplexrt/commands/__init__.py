"""Chooses a tool and fills its arguments from a turn's text, on the device."""
