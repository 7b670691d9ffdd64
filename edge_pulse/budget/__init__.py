"""Publishes a rounded copy of a policy whose actions stay within a stated error. Needs torch."""

from edge_pulse.extras import require_extra

require_extra("cloud", "torch")

from edge_pulse.budget.action_budget import ActionBudget  # noqa: E402

__all__ = ["ActionBudget"]
