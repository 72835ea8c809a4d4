"""A Ray cluster of a head and two workers that stays on loopback. Run as a script, it is that cluster."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ENVIRONMENT = {
    # On any system, 0 makes Ray take 127.0.0.1 as its address and listen only there. Otherwise it finds its
    # address by opening a socket towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # else Ray leaves one in the home folder
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "no_proxy": "127.0.0.1,localhost",
    "no_grpc_proxy": "127.0.0.1,localhost",
}

# Every Ray process tries several makers' libraries to learn what kind its GPUs are, unless it knows already.
SITECUSTOMIZE = """
from ray._private import accelerators

known = {manager.get_resource_name(): manager for manager in accelerators.get_all_accelerator_managers()}
known["GPU"] = accelerators.NvidiaGPUAcceleratorManager
accelerators.get_accelerator_manager_for_resource._resource_name_to_accelerator_manager = known
"""


class Cluster:
    def __init__(self, process, environment):
        self._process, self.environment = process, environment
        self.address = process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")

    def kill_a_machine(self):
        print("kill", file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "killed\n"


@contextmanager
def local_cluster():
    """Starts the cluster, whose workers each claim a core and a GPU, in a folder with no test's files."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        environment = quiet_environment(Path(folder))
        command = [sys.executable, "-P", __file__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, cwd=folder, **pipes) as process:
            yield Cluster(process, environment)  # it stops when its stdin closes


def quiet_environment(folder):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(SITECUSTOMIZE)
    path = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    return os.environ | ENVIRONMENT | {"PYTHONPATH": path, "RAY_TMPDIR": str(folder)}


def serve():
    from unittest.mock import patch

    from ray._private import accelerators, node
    from ray.cluster_utils import Cluster

    # Ray has no switch for either. Its API server asks the clouds' metadata services where it is, even with
    # the dashboard and usage statistics off; and the search for accelerators can ask Google's.
    patch.object(node.Node, "start_api_server").start()
    patch.object(accelerators, "get_all_accelerator_resource_names", set).start()

    cluster = Cluster()
    shared = {"node_ip_address": "127.0.0.1", "include_log_monitor": False}
    try:
        cluster.add_node(num_cpus=0, include_dashboard=False, no_monitor=True, **shared)
        workers = [cluster.add_node(num_cpus=1, num_gpus=1, **shared) for _ in range(2)]
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            cluster.remove_node(workers.pop(), allow_graceful=False)
            print("killed", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    serve()
