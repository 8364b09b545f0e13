"""Serves a bundle's policy to robots over openpi's protocol, so they need no latentcache.

`server.py` accepts connections, `session.py` answers the requests of one, and `messages.py` reads
and writes the bytes. They need the extra `serve`.
"""
