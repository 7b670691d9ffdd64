"""Signed, lossless weight patches over MQTT for robots on bad networks."""
