"""One module for each architecture. A model class owns the shared weights, and a stream one sequence's state."""
