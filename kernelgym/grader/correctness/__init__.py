"""What decides whether an output is right: the reference, hidden inputs, tolerances and the comparison."""
