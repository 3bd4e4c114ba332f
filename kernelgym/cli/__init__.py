"""The `kernelgym` command."""

from kernelgym.cli.app import main

__all__ = ["main"]
