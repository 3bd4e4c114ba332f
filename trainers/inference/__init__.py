"""Generating replies: with transformers, with vLLM, or through an OpenAI-compatible endpoint."""
