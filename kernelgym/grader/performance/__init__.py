"""How fast a correct solution is: timing, profiles and hardware rates."""
