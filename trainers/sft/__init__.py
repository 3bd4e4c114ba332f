"""The supervised cold start, and the commands that collect and export its data."""
