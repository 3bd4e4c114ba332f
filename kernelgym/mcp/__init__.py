"""`kernelgym mcp`: the agent's tools over the Model Context Protocol. `Session.begin` says what each call does."""
