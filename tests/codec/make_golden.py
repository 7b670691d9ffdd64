"""Write tests/golden/patch_v*.json. Run it only to add a case: old patches must decode for ever."""

import base64
import json
from pathlib import Path

import ml_dtypes
import numpy as np

from edge_pulse.codec import EMPTY, TensorSet, encode

GOLDEN = Path(__file__).parent.parent / "golden"


def cases():
    rng = np.random.default_rng(0)

    def pair(old, new, dtype):
        return {"w": old.astype(dtype)}, {"w": new.astype(dtype)}

    def text(data):
        return {"policy.json": np.frombuffer(data, np.uint8)}

    small = rng.normal(size=(3, 4)).astype("f4")
    yield (
        "directory",
        {"gone": small + 1, "kept": small, "turned": small + 2},
        {
            "kept": small,
            "turned": (small + 2).reshape(4, 3),
            "renamed": small + 1,
            "count": np.array(7, ">i8"),
            "twin": np.array(7, ">i8"),
            "ü": np.zeros((0, 2), bool),
        },
    )
    yield "planes", {}, {"w": rng.normal(size=300).astype("f2")}
    document = json.dumps({f"joint{i}": i * i for i in range(30)}).encode()
    yield "bytes", text(document), text(document.replace(b"joint7", b"left knee"))
    weights = rng.normal(0, 0.05, (32, 32))
    rates = rng.lognormal(size=(32, 1)) * rng.lognormal(size=32)
    moved = weights + 1e-3 * rates * rng.normal(size=weights.shape)
    yield "plain", *pair(weights[0], moved[0], "f8")
    yield "full float32", *pair(weights[:16], moved[:16], "f4")
    yield "full bfloat16", *pair(weights, moved, ml_dtypes.bfloat16)
    yield "idle bits", *pair(weights.astype("f2"), moved.astype("f2"), "f4")
    yield "integers", *pair(np.rint(weights * 500), np.rint(moved * 500), "i1")
    large = np.resize(weights.ravel()[:16] * 4.0 ** -np.arange(16).clip(0, 5), 1 << 17)
    nudged = large + (rng.random(large.size) < 0.003) * rng.normal(0, 1e-4, large.size)
    yield "sparse", *pair(large, nudged, ml_dtypes.bfloat16)
    tiled = np.resize(np.array([1e-3, 0.5, -0.5, 0.7, 0.9, 0.6, 0.8] + [0.75] * 40), 17_000)
    yield "two batches", *pair(tiled, tiled + 1e-3, "f2")
    ones = np.ones((1 << 19) + 3, "i1")
    yield "unchanged block", *pair(ones, np.r_[ones[:-1], 5], "i1")
    on_grid = [np.rint(x / 0.01).astype("f4") * np.float32(0.0123) for x in (weights, moved)]
    yield "grid", *pair(*on_grid, "f4")
    cycle = np.resize(weights.ravel()[:61] * 4.0 ** -(np.arange(61) % 7), (1 << 19) + 9)
    nudged = cycle + (rng.random(cycle.size) < 0.0005) * rng.normal(0, 1e-5, cycle.size)
    yield "joined", *pair(cycle, nudged, ml_dtypes.bfloat16)
    yield "float8", *pair(weights * 20, moved * 20, ml_dtypes.float8_e4m3fn)
    yield "listed", *pair(weights[0], moved[0], "f4")
    rare = np.resize(np.r_[np.linspace(0.1, 0.9, 59), 1e-4, -3e-5], 1 << 17)
    yield "split", *pair(rare, rare + 1e-6 * rng.normal(size=rare.size), ml_dtypes.bfloat16)
    rows = np.resize(weights[:, :31], (96, 256))
    still = rows + 3e-4 * rng.normal(size=rows.shape) * (np.arange(96) % 4 > 0)[:, None]
    yield "lanes and still rows", *pair(rows, still, "f2")


def main():
    known = {name for path in GOLDEN.glob("patch_v*.json") for name in json.loads(path.read_text())}
    for name, old, new in cases():
        old, new = TensorSet(old), TensorSet(new)
        patch = encode(old, new)
        name += " as moves" * (patch[1] == 3)
        if name in known or name in ("joined as moves", "two batches as moves"):
            continue
        path = GOLDEN / f"patch_v{patch[1]}.json"
        golden = json.loads(path.read_text()) if path.exists() else {}
        golden[name] = {
            "base": base64.b64encode(encode(EMPTY, old)).decode(),
            "patch": base64.b64encode(patch).decode(),
            "digest": new.digest.hex(),
        }
        path.write_text(json.dumps(golden, indent=1) + "\n")


if __name__ == "__main__":
    main()
