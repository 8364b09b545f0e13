"""Loads a bundle and runs its policy.

`load.py` builds a `LoadedPolicy`, and `replay.py` checks it. Any number of runners can share one.
In a step of `runner.py`, `observations.py` checks the input and `encoding.py` turns it into rows.
Each environment has a rollout from `rollout.py`, which keeps its rows in a history from
`history.py`, and decides when the policy is called and which action is executed. `preflight/`
looks for mistakes in the input, such as a BGR camera.
"""
