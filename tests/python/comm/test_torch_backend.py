import sys
from pathlib import Path

from comm.ranks import output_of, started
from processes import run_python


def test_torch_distributed_gives_what_gloo_gives(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", Path(__file__).with_name("beside_gloo.py"), tmp_path]
    with started([(command, {"GLOO_SOCKET_IFNAME": "lo"})]) as (process,):
        assert output_of(process) == "passed\n" * 2


def test_an_import_registers_it_where_autoloading_is_off():
    program = """
import torch.distributed as dist
print("plait" in dist.Backend.backend_list)
import plait.distributed
dist.init_process_group("plait", store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend())
"""
    assert run_python(program, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}) == "False\nplait\n"
