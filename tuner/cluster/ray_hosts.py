"""A Ray cluster's hosts: an actor for each GPU or, for the CPU, for each node."""

import logging
import os
import re
import site
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from typing import Any

from tuner.cluster.hosts import Host, HostLostError, R, Seat
from tuner.schedules.toolchain.scratch import scratch_folder

_START_S, _CALL_S, _CONNECT_S = 120, 600, 5
# At Ray's niceness of 15, any other program on the node would starve an agent and skew its times.
_FULL_PRIORITY = {"runtime_env": {"env_vars": {"RAY_worker_niceness": "0"}}}


class _Actor:
    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        return function(*arguments)


class RayHost(Host):
    def __init__(self, name: str, seat: Seat, node: str, resources: Mapping[str, float]) -> None:
        super().__init__(name, seat)
        self._node, self._resources = node, resources
        self._actor: Any = None

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        timeout = _CALL_S if self._actor else _START_S
        if self._actor is None:
            place = NodeAffinitySchedulingStrategy(self._node, soft=False)
            options = {**self._resources, **_FULL_PRIORITY, "scheduling_strategy": place}
            self._actor = ray.remote(_Actor).options(**options).remote()
        try:
            result: R = ray.get(self._actor.call.remote(function, *arguments), timeout=timeout)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.GetTimeoutError:
            raise HostLostError(
                f"no answer within {timeout} s; is it busy with other work?"
            ) from None
        except ray.exceptions.RayError as error:
            raise HostLostError(str(error).strip().splitlines()[0]) from None
        return result

    def close(self) -> None:
        import ray

        actor, self._actor = self._actor, None
        if actor is not None and ray.is_initialized():
            ray.kill(actor)

    @property
    def is_gone(self) -> bool:
        import ray

        return not any(node["Alive"] and node["NodeID"] == self._node for node in ray.nodes())


class Cluster:
    """Holds a Ray cluster's nodes as they were when it was opened."""

    def __init__(self, nodes: list[Mapping[str, Any]]) -> None:
        self._nodes = nodes
        self.target = "cuda" if any(node["Resources"].get("GPU") for node in nodes) else "cpu"

    def hosts(self, target: str, threads: int | None = None) -> list[Host]:
        """Make a host for each GPU, or for each whole node, which a CPU kernel needs to itself."""
        hosts: list[Host] = []
        for node in self._nodes:
            name, place = f"{node['NodeManagerHostname']}/{node['NodeID'][:6]}", node["NodeID"]
            cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            if target == "cpu" and cores:
                seat = Seat(target, threads=min(cores, threads or _asked_threads() or cores))
                hosts.append(RayHost(name, seat, place, {"num_cpus": cores}))
            for gpu in range(gpus * (target == "cuda")):
                seat, share = Seat(target, sharers=gpus), {"num_gpus": 1, "num_cpus": cores // gpus}
                hosts.append(RayHost(f"{name} GPU {gpu}", seat, place, share))
        if not hosts:
            raise ValueError(f"the Ray cluster offers no {'GPU' if target == 'cuda' else 'CPU'}")
        return hosts


def _asked_threads() -> int | None:
    text = os.environ.get("OMP_NUM_THREADS", "")
    return int(text) if text.isdecimal() else None


@contextmanager
def open_cluster(address: str) -> Iterator[Cluster]:
    """Connect to a Ray cluster or, for `local`, start one that keeps to loopback."""
    if not find_spec("ray"):
        raise ValueError("--ray needs Ray: pip install 'tir-tuner[ray]'")
    address, settings = address.strip(), {"RAY_USAGE_STATS_ENABLED": "0"}
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    # Ray prints pages about a node's death where the results go. The driver says it in a line.
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), ExitStack() as stack:
        if is_local := address.lower() == "local":
            address, options["include_dashboard"] = "local", False
            options["object_store_memory"] = 256 << 20
            # Even with both off, Ray asks the clouds' metadata services unless it finds this file.
            home = stack.enter_context(scratch_folder())
            (home / "ray_bootstrap_config.yaml").write_text("{}\n")
            settings |= {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
        if is_local or _reach(address) in ("localhost", "127.0.0.1", "::1"):
            settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: stay on loopback
        with _environment(settings):
            import ray

            try:
                ray.init(address, **options)
            except (OSError, RuntimeError, ValueError) as error:
                raise ValueError(f"cannot use the Ray cluster {address!r}: {error}") from None
        stack.callback(ray.shutdown)
        yield Cluster([node for node in ray.nodes() if node["Alive"]])


def _reach(address: str) -> str:
    """Check that the address answers, and return its host. Ray would keep trying for minutes."""
    if address == "auto":
        return ""
    parts = re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d{1,5})", address)
    if not parts or int(parts[2]) > 65535:
        raise ValueError(f"--ray takes HOST:PORT, ray://HOST:PORT, auto or local, not {address!r}")
    try:
        socket.create_connection((parts[1], int(parts[2])), _CONNECT_S).close()
    except OSError as error:
        raise ValueError(
            f"no Ray cluster answers at {address}: {error.strerror or error}"
        ) from None
    return parts[1]


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name)
        os.environ.update({name: before[name] for name in settings if name in before})
