"""The Gymnasium environments, and the prompts that they show a policy."""
