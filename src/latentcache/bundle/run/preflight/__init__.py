"""Looks for the mistakes that a robot's input can have although its types and shapes are right.

`cameras.py` and `ranges.py` compare one observation with training's data. `guard.py` decides when
a runner does that, and what becomes of the findings.
"""
