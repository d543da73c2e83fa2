"""vLLM's workers listen on every interface, so they are given none but the loopback."""

import ctypes
import fcntl
import os
import socket
import struct

_NEW_NETWORK, _SET_FLAGS, _UP = 0x40000000, 0x8914, 1  # Linux's numbers


def only_loopback() -> None:
    """Move this process, and those that it starts, to a network of their own. It needs root."""
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace; run this as root")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
