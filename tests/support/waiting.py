import time


def wait_until(condition, timeout_s=30):
    """Return the condition's first true value, or fail."""
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still false after {timeout_s} s: {condition}"
        time.sleep(0.02)
    return value
