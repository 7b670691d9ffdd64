"""What `edge-pulse train` puts around the learner: publishing, checkpoints and progress."""
