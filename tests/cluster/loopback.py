"""Programs that start Ray. They run where loopback is the only network, and check that it was."""

import fcntl
import json
import os
import socket
import struct
import sys
from pathlib import Path

from tests.helpers import finish, processes_with, start, wait_until
from tuner.search_db import Database, database_path

_SET_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41


def unroutable_packets():
    lines = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines())
    names, counts = (line for line in lines if line[0] == "Ip:")
    return int(counts[names.index("OutNoRoutes")])


def agents_niceness():
    ours = f"RAY_TMPDIR={os.environ['RAY_TMPDIR']}"
    return {
        os.getpriority(os.PRIO_PROCESS, process)
        for process in processes_with("environ", ours) & processes_with("cmdline", "ray::_Actor")
    }


def local(*arguments):
    return finish(start("-m", "tuner", *arguments, "--ray", "local"))


def two_nodes(*arguments):
    """The second is killed once each of them has stored a trial."""
    Path.home().joinpath("ray_bootstrap_config.yaml").write_text("{}\n")  # or it asks the clouds
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = ""  # or it reports that it will not report
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {**node, "include_dashboard": False, "_system_config": checks}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        second = cluster.add_node(**node)
        search = start("-m", "tuner", *arguments, "--ray", cluster.address)

        def begun():
            with Database(database_path()) as database:
                return len(database.trial_counts()) >= 2 or search.poll() is not None

        wait_until(begun, seconds=300)
        assert agents_niceness() == {os.nice(0)}
        cluster.remove_node(second, allow_graceful=False)
        return finish(search)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    done = {"local": local, "two_nodes": two_nodes}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps([json.loads(done.stdout), done.stderr, unroutable_packets()]))
