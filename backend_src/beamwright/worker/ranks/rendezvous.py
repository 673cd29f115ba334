"""How ranks find each other. They use no default process group, which may be the caller's own."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
from torch import distributed

from beamwright.errors import ConfigError
from beamwright.kernels.collectives import Ranks

FOREVER = timedelta(days=3650)
"""An idle follower waits for its next plan without limit. The heartbeat notices a lost rank."""
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    store: Any
    host: str
    """Where the store is."""
    port: int
    rank: int
    size: int
    local_rank: int
    local_size: int

    @classmethod
    def open_local(cls, size: int) -> Self:
        """Opens a store, for a leader that starts its own followers."""
        # By itself, a store would listen on every interface.
        listener = socket.create_server((_LOOPBACK, 0))
        port = listener.getsockname()[1]
        serving = {"is_master": True, "master_listen_fd": listener.detach()}
        return cls.join_local(port, 0, size, wait_for_workers=False, **serving)

    @classmethod
    def join_local(cls, port: int, rank: int, size: int, **options: Any) -> Self:
        store = distributed.TCPStore(_LOOPBACK, port, **options)
        places = {"rank": rank, "local_rank": rank, "size": size, "local_size": size}
        return cls(store=store, host=_LOOPBACK, port=port, **places)

    @classmethod
    def join_torchrun(cls) -> Self:
        """Joins the store of torchrun's agent, which outlives a restart of the ranks."""
        given = os.environ
        host, port = given["MASTER_ADDR"], int(given["MASTER_PORT"])
        store, rank, size = next(distributed.rendezvous("env://", timeout=FOREVER))
        attempt = f"beamwright {given.get('TORCHELASTIC_RESTART_COUNT')}"
        return cls(
            store=distributed.PrefixStore(attempt, store),
            host=host,
            port=port,
            rank=rank,
            size=size,
            local_rank=int(given["LOCAL_RANK"]),
            local_size=int(given["LOCAL_WORLD_SIZE"]),
        )

    def announce(self) -> None:
        self.store.set(f"present {self.rank}", "")

    def find_absent(self) -> list[int]:
        return [rank for rank in range(1, self.size) if not self.store.check([f"present {rank}"])]

    def report_fault(self, message: str) -> None:
        self.store.compare_set("fault", "", f"Rank {self.rank}: {message}")

    def read_fault(self) -> str | None:
        """The first that a follower reported."""
        return self.store.get("fault").decode() if self.store.check(["fault"]) else None

    def connect_hosts(self, name: str, timeout: timedelta = FOREVER) -> Ranks:
        """Connects the ranks over gloo. Every rank must call it, with the same name."""
        gloo: Any = distributed.ProcessGroupGloo
        options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME")
        where = {"interface": interface} if interface else {"hostname": self._own_address()}
        options._devices, options._threads = [gloo.create_device(**where)], 1
        options._timeout = timeout
        return self._ranks(gloo, name, options)

    def connect_devices(self, device: torch.device) -> Ranks:
        if device.type == "cpu":
            return self.connect_hosts("devices")
        if not distributed.is_nccl_available():
            raise ConfigError(f"torch {torch.__version__} was built without NCCL.")
        if self.host == _LOOPBACK:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(device)
        nccl: Any = distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = FOREVER
        return self._ranks(nccl, "devices", options)

    def _ranks(self, backend: Any, name: str, options: Any) -> Ranks:
        group = backend(distributed.PrefixStore(name, self.store), self.rank, self.size, options)
        return Ranks(self.rank, self.size, group, self.local_size)

    def _own_address(self) -> str:
        """The one from which this machine reaches the store. Nothing is sent."""
        family, kind, _, _, address = socket.getaddrinfo(
            self.host, self.port, 0, socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as route:
            route.connect(address)
            return route.getsockname()[0]
