import socket
from pathlib import Path

from tests.helpers import start


def torchrun(processes, *arguments, **environment):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return start("-m", "torch.distributed.run", f"--nproc-per-node={processes}", *loopback, *arguments, **environment)


def ranks_of(agent):
    tasks = Path(f"/proc/{agent.pid}/task").iterdir()
    return sorted(int(pid) for task in tasks for pid in (task / "children").read_text().split())


def bare_ranks(count, *arguments, **environment):
    """Ranks with no agent to end them, as on separate nodes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return [start(*arguments, RANK=str(rank), **shared, **environment) for rank in range(count)]
