"""Drives the demo's simulator through openpi's client, where latentcache is not installed.

The arguments are the simulator's file, the host and the port. This prints the hand's paths.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path

import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

assert sys.version_info[:2] == (3, 10) and importlib.util.find_spec("latentcache") is None
file, host, port = sys.argv[1:]
source = Path(file).read_text().replace("from latentcache._util.types import Array", "")
exec(source, env := {"Array": np.ndarray, "__name__": "__main__"})

client = WebsocketClientPolicy(host, int(port), api_key=os.environ["LATENTCACHE_API_KEY"])
policy = ActionChunkBroker(client, action_horizon=1)
start = env["ReachEnv"](2, np.random.default_rng(1))
done = env["roll_out"](
    start, lambda frame: policy.infer({"frames": frame})["actions"], policy.reset
)
print(json.dumps(done.paths.tolist()))
