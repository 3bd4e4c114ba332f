"""`kernelgym eval`, which measures a policy, and `kernelgym ablate`, which trains several and compares them."""
