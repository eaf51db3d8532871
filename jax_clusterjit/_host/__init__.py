"""Keyed transfers between compiled code and the host."""

from jax_clusterjit._host import control_flow
from jax_clusterjit._host.api import host_compute, recv_from_host, send_to_host
from jax_clusterjit._host.custom_rules import may_transfer
from jax_clusterjit._host.host import Host
from jax_clusterjit._host.primitives import TRANSFERS, has_transfers, perform

control_flow.install()

__all__ = [
    "TRANSFERS",
    "Host",
    "has_transfers",
    "host_compute",
    "may_transfer",
    "perform",
    "recv_from_host",
    "send_to_host",
]
