"""Seeds. All randomness is derived from the run's seed and a label for each use."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Hash the parts into a 63-bit seed. Knowing one derived seed reveals nothing about the others."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
