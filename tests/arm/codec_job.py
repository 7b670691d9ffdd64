"""For each NAME.base and NAME.patch in a folder, writes what this processor makes of them."""

import platform
import sys
from pathlib import Path

from edge_pulse.codec import EMPTY, decode, encode, native

for path in Path(sys.argv[1]).glob("*.patch"):
    old = decode(EMPTY, path.with_suffix(".base").read_bytes())
    new = decode(old, path.read_bytes())
    path.with_suffix(".decoded").write_bytes(b"".join(new[name].tobytes() for name in sorted(new)))
    path.with_suffix(".base-again").write_bytes(encode(EMPTY, old))
    path.with_suffix(".patch-again").write_bytes(encode(old, new))
print(platform.machine(), *(build.variant for build in native.builds()))
