"""A digest of this package's source, for the keys of compiled code.

Triton and Numba notice a change only in the functions that they compile. A kernel also holds constants and
properties from other files, so after an upgrade their caches could give one that is out of date.
"""

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
