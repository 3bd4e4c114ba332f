"""Solutions that call `load_inline`: C++ on the host, and with `.cu` sources CUDA."""
