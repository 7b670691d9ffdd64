"""PPO for tasks with vector observations and continuous actions. Start reading at `learner.py`."""
