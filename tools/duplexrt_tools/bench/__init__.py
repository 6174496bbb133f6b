"""The bench: labelled clips, the systems under test, scenarios, metrics and reports."""
