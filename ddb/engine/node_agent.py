"""One node's torchrun: python -m ddb.engine.node_agent ARGUMENTS

It stops at EOF on stdin, which, unlike a signal, passes through ssh and follows a parent's death.
"""

import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

import psutil
from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ddb.core.parallel import get_cpu_count

LOOPBACK = "127.0.0.1"


def _stop_at_end_of_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _find_route_interface(address: str) -> str | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # only looks up the route
        for name, entries in psutil.net_if_addrs().items():
            if probe.getsockname()[0] in (entry.address for entry in entries):
                return name
    return None


def _start_loopback_store(port: int) -> TCPStore:
    """torchrun's own store would listen on every interface. It joins this multi-tenant one."""
    descriptor = socket.create_server((LOOPBACK, port)).detach()
    return TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=descriptor,
    )


def main() -> None:
    options = run.parse_args(sys.argv[1:])
    os.environ.setdefault(
        "OMP_NUM_THREADS", str(max(1, get_cpu_count() // int(options.nproc_per_node)))
    )
    interface = _find_route_interface(options.master_addr)
    if options.master_addr == LOOPBACK and interface:
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    elif interface:
        # Gloo defaults to the hostname's address, which is a loopback address on Debian and Ubuntu.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if options.master_addr == LOOPBACK and options.node_rank == 0:
        _store = _start_loopback_store(options.master_port)  # it serves while it is referenced
    logging.disable()  # torchrun's failure report would hide the stage's own error message
    threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    try:
        run.run(options)
    except SignalException:
        sys.exit(1)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            sys.exit(
                f"Error: process {rank}, on {socket.gethostname()}, died of "
                f"{failure.signal_name()}. `dvc repro` resumes from the last checkpoint"
            )
        sys.exit(1)


if __name__ == "__main__":
    main()
