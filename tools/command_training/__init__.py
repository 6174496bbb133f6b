"""The training data of the command heads."""
