"""Run a stage as several processes, on the machines that `runtime` names."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from torch import distributed as dist

from ddb.core.console import console, log_info
from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup
from ddb.core.errors import LaunchRequired, RankFinished, UserError, is_under_torchrun
from ddb.engine.config import RuntimeConfig
from ddb.engine.interrupts import defer_interrupts
from ddb.engine.runtime import select_device

COLLECTIVE_TIMEOUT = timedelta(minutes=10)
GRACE_SECONDS = 60  # torchrun gives its processes 30 to write a checkpoint


def join_process_group(config: RuntimeConfig, batch_size: int = 0) -> ProcessGroup:
    """Join the largest group of processes that divides `batch_size`.

    Raises LaunchRequired if they are yet to be started, and RankFinished in a surplus process.
    """
    is_launched = is_under_torchrun()
    process_count = config.processes * (1 + len(config.other_machines))
    rank, process_count = (
        (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        if is_launched
        else (0, process_count)
    )
    world_size = max(number for number in range(1, process_count + 1) if batch_size % number == 0)
    if world_size > 1 and not is_launched:
        raise LaunchRequired
    if rank >= world_size:
        raise RankFinished
    console.quiet = rank > 0
    if world_size < process_count:
        log_info(
            f"A batch of {batch_size} can be shared by only {world_size} of {process_count} "
            "processes."
        )
    if world_size == 1:
        return SINGLE_PROCESS
    on_gpu = select_device(config, is_distributed=True).type == "cuda"
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=world_size, timeout=COLLECTIVE_TIMEOUT)
    return ProcessGroup(rank, world_size)


def destroy_process_group() -> None:
    """Only after success: NCCL would wait here for the others, which may be waiting in a step."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _resolve_master_address(config: RuntimeConfig) -> str:
    if not config.other_machines:
        return "127.0.0.1"
    if config.address:
        return config.address
    with suppress(OSError):
        if not (address := socket.gethostbyname(socket.gethostname())).startswith("127."):
            return address
    raise UserError(
        f"hostname {socket.gethostname()!r} has no routable IP address; set runtime.address"
    )


def launch_processes(command: Sequence[str], config: RuntimeConfig) -> int:
    """Run the module `command` on every node, and return the exit status. One failure stops all."""
    prefixes = ["", *config.other_machines]
    address = _resolve_master_address(config)
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    torchrun = [sys.executable, "-m", "ddb.engine.node_agent", f"--nnodes={len(prefixes)}"]
    torchrun += [f"--nproc-per-node={config.processes}"]
    torchrun += [f"--master-addr={address}", f"--master-port={port}"]
    with defer_interrupts() as is_interrupted:
        processes = [
            _start_node(prefix, [*torchrun, f"--node-rank={node}", "-m", *command])
            for node, prefix in enumerate(prefixes)
        ]
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            if is_interrupted():
                break
            time.sleep(0.1)
        _stop_nodes(processes)
        if is_interrupted() and any(process.returncode for process in processes):
            log_info("All processes have been stopped.")
    for prefix, status in zip(prefixes, statuses, strict=True):
        if prefix and status and not statuses[0]:
            raise UserError(
                f"{prefix!r} in runtime.other_machines ended with status {status}. Unless a reason "
                f"is above, check that it opens a shell with {Path.cwd()} and {sys.executable}"
            )
    return int(any(process.returncode for process in processes))


def _start_node(prefix: str, command: Sequence[str]) -> subprocess.Popen[bytes]:
    """`command` is written to a shell's stdin, because ssh would split its arguments again."""
    process = subprocess.Popen(
        f"exec {prefix} sh", shell=True, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
    )
    assert process.stdin is not None
    with suppress(BrokenPipeError):  # the caller reports its exit status
        line = f"cd {shlex.quote(str(Path.cwd()))} || exit; exec {shlex.join(command)}\n"
        process.stdin.write(os.fsencode(line))
    return process


def _stop_nodes(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        assert process.stdin is not None
        process.stdin.close()
    for process in processes:
        try:
            process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
