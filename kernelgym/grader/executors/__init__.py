"""Everything in grading that differs between the `cuda`, `cpu` and `sim` devices."""
