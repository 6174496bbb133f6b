"""Shared by Responders: fact retrieval, intent routing, consent parsing and guardrails."""
