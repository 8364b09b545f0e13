"""Bundles: folders that hold a trained policy and everything that it needs on a robot.

`save/` writes a bundle for one policy, and `sets/` writes one for several training runs. `run/`
loads a bundle, checks it against its recording, and runs it. The modules in this folder define the
format that those three share. Start with `directory.py` and `contract.py`.
"""
