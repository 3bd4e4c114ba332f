"""The kernel languages that come as extras: Helion, TileLang and CuTe DSL. Each module adapts one library."""
