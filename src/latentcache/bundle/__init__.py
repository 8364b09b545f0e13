"""A policy with all that it needs on the robot, and the proof that it sees what training saw."""
