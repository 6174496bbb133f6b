"""The remote side (`duplexrt brain`): it runs a coding agent and serves it to devices."""
