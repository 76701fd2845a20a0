import socket

import pytest

from .support import python


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_two_processes_train_as_one(engine, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    result = python(*torchrun, "-m", "tests.distributed_worker", engine, tmp_path)
    assert result.stdout.count("all equal") == 2
