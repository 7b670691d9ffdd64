"""The demo: a learner and three robots on faulty links, end to end."""
