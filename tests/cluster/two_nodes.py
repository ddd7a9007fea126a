"""Runs two Ray nodes on loopback, each in its own folder, until it is stopped."""

import json
import os
import sys
import time
from pathlib import Path

from amago_like.cluster.connection import private_ray

root = Path(sys.argv[1])
with private_ray():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for name in ("first", "second"):
        (root / name).mkdir()
        os.chdir(root / name)
        node = cluster.add_node(num_cpus=2, include_dashboard=False, node_ip_address="127.0.0.1")
facts = {"address": cluster.address, "session": node.get_session_dir_path()}
(root / "cluster.partial").write_text(json.dumps(facts))
(root / "cluster.partial").rename(root / "cluster.json")
time.sleep(900)
