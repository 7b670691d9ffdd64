"""Puts checkpoints and ONNX files under an action budget, without the code that trained them."""
