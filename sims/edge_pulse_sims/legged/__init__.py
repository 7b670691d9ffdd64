"""Legged robots in MuJoCo, driven as the YAML file in a release says."""
