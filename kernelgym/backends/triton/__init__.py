"""The Triton backend. Every use of Triton's private API lives in this package, and its tests fail when one moves."""
