"""The backends for solutions that call `load_inline`: C++ on the CPU, and CUDA."""
