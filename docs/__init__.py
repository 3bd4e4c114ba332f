"""The manual, and what generates a part of it."""
