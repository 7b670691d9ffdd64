"""What a release is: its tensors and files, and the JSON files that describe a policy."""
