"""From a config to a running job: early checks, GPU placement, estimates, and the order of the stages."""
