"""Task synthesis: new tasks composed from a catalogue of operators."""
