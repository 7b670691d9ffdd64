"""The learner and the fleet service."""
