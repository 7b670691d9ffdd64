"""Key files on disk: loading them, enrolment, rotation and revocation."""
