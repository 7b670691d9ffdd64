"""What the group, pin, unpin, rollback and audit commands share."""
