"""A run's folder and what is stored in it, its progress output, and stopping it safely."""
