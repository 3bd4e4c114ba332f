"""What answers a chat: a model that is being trained, through an engine, or an OpenAI-compatible endpoint."""
