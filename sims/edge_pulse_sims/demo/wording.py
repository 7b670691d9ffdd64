"""Phrases and number formats that the terminal and the report share."""

from edge_pulse_sims.demo.plan import Plan
from edge_pulse_sims.demo.record import Cost, RunRecord


def size(byte_count: float) -> str:
    return f"{byte_count / 1e6:.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.1f} kB"


def rate(bits_per_s: float) -> str:
    return f"{bits_per_s / 1e6:g} Mbit/s" if bits_per_s >= 1e6 else f"{bits_per_s / 1e3:g} kbit/s"


def whole(number: float | None) -> str:
    return "-" if number is None else f"{round(number):,}"


def verdict(record: RunRecord) -> str:
    if record.differing:
        names = ", ".join(robot.name for robot in record.differing)
        return f"FAILED: the learner's last release, version {record.version}, is not on {names}."
    return (
        f"All {len(record.robots)} robots hold version {record.version}, "
        "bit for bit as the learner published it."
    )


def formats(cost: Cost, plan: Plan) -> list[tuple[str, int]]:
    """Each format's name, with its precision, and its bytes. The patch comes first."""
    rows = [
        (f"edge-pulse patch, {plan.published_as}", cost.patch),
        (f"PULSE paper's format, {plan.published_as}", cost.pulse),
        (f"compressed snapshot, {plan.published_as}", cost.compressed_snapshot),
    ]
    if plan.precision != "exact":
        rows.append((f"raw snapshot, {plan.precision}", cost.dense))
    return [*rows, ("raw snapshot, float32", cost.dense_float32)]
