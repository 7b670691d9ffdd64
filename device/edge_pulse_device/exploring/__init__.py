"""Adds noise to a policy's actions, and records the experience for a learner."""
