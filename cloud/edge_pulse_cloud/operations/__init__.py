"""What the group, pin, unpin, rollback, rollout and audit commands share."""
