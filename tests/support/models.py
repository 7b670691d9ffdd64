import numpy as np


def model(values=2000, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "layer.weight": rng.standard_normal((values // 10, 10), dtype=np.float32),
        "updates": np.array(0, np.int64),
    }


def trained(weights, share=0.01):
    """The next update: `share` of the weights move a little."""
    rng = np.random.default_rng(int(weights["updates"]) + 1000)
    old = weights["layer.weight"]
    step = rng.standard_normal(old.shape, dtype=np.float32) * (rng.random(old.shape) < share)
    return {"layer.weight": old + np.float32(1e-3) * step, "updates": weights["updates"] + 1}


def same_bits(a, b):
    return set(a) == set(b) and all(
        (a[k].dtype, a[k].shape, a[k].tobytes()) == (b[k].dtype, b[k].shape, b[k].tobytes())
        for k in a
    )
