"""Using a policy without training it: `eval`, `optimize`, and `ablate`, which trains several and compares them."""
