"""The default profile's Listener and Responder, each a cascade of small models."""
