"""Launchers, deaths and signals."""

import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import plait
from comm.ranks import output_of, python_ranks, started
from processes import error_line, run_plait, run_python

PRELUDE = """
import os, sys, time, numpy as np, plait
comm = plait.comm.init(timeout=60)
x = np.ones(3_000_000)
def report(call):
    try:
        print("ready", flush=True)
        while True:
            call()
    except (plait.comm.CommError, KeyboardInterrupt) as error:
        print(repr(error))
"""


def wait_until_ready(processes):
    for process in processes:
        assert process.stdout.readline() == "ready\n", process.stderr.read()


def names_held_by(processes):
    """Those of their sockets and shared memory. Other tests may have some at the same time."""
    folders = [Path(f"/proc/{process.pid}") for process in processes]
    held = [str(path.readlink()) for folder in folders for path in (folder / "fd").iterdir()]
    held += [word for folder in folders for word in (folder / "maps").read_text().split()]
    sockets = {name for inode, name in named_sockets() if f"socket:[{inode}]" in held}
    return sockets | {name for name in held if name.startswith("/dev/shm")}


def named_sockets():
    rows = map(str.split, Path("/proc/net/unix").read_text().splitlines())
    return [row[6:8] for row in rows if len(row) == 8]


@pytest.mark.parametrize(
    "call",
    [
        "comm.all_reduce(x, op='max')",
        "comm.all_to_all(x.copy(), x)",
        "comm.barrier(async_op=True).wait()",
        "comm.recv(x, 1 if comm.rank != 1 else 0)",
    ],
)
def test_a_killed_rank_is_named_by_all_and_leaves_nothing(call):
    # A forked child, such as a data loader's, must not keep the rank alive in its neighbours' eyes.
    program = f"{PRELUDE}\nif os.fork() == 0: os._exit(len(sys.stdin.read()))\nreport(lambda: {call})"
    with python_ranks(3, program) as processes:
        wait_until_ready(processes)
        names = names_held_by(processes)
        processes[1].kill()
        for survivor in processes[::2]:
            assert "rank 1 has died" in output_of(survivor, timeout=10)
    assert names and all(name.startswith("@plait/") for name in names)
    assert not names & {name for _, name in named_sockets()}


def test_ctrl_c_ends_a_wait_and_tells_the_others():
    program = f"{PRELUDE}\nreport(comm.barrier if comm.rank < 2 else lambda: comm.recv(x, 1))"
    with python_ranks(3, program) as processes:
        wait_until_ready(processes)
        with pytest.raises(subprocess.TimeoutExpired):
            processes[0].wait(0.3)
        processes[0].send_signal(signal.SIGINT)
        first, *others = (output_of(process, timeout=10) for process in processes)
    assert "KeyboardInterrupt" in first
    assert all("rank 0 was interrupted" in other for other in others)


@pytest.mark.parametrize("handler", ["comm.close()", "comm.barrier()"])
def test_a_signal_handler_never_waits_for_the_call_that_it_interrupts(handler):
    program = f"""{PRELUDE}
import signal
signal.signal(signal.SIGALRM, lambda *_: {handler})
if comm.rank == 0:
    signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    input() if comm.rank else comm.barrier()
except plait.Error as error:
    print(error)
"""
    with python_ranks(2, program) as processes:
        assert ("has closed" if "close" in handler else "waits in another") in output_of(processes[0], timeout=20)


def test_exiting_with_calls_under_way_does_not_wait_for_them():
    program = f"{PRELUDE}\ncomm.all_reduce(x, async_op=True), comm.recv(x, async_op=True)\nif comm.rank: input()"
    with python_ranks(2, program.replace("comm.all_reduce", "comm.rank or comm.all_reduce")) as processes:
        assert output_of(processes[0], timeout=20) == ""


def test_a_forked_child_is_refused_and_harms_nothing():
    program = f"""{PRELUDE}
shared = comm.empty(5000, "f32")
shared[:] = 1
if os.fork() == 0:
    try:
        comm.barrier()
    except plait.Error as error:
        print(error)
    del shared
    sys.exit()
os.wait()
comm.all_reduce(shared)
print(shared.sum())
"""
    with python_ranks(2, program) as processes:
        for process in processes:
            refusal, total = output_of(process).splitlines()
            assert "inherited through fork" in refusal
            assert total == "10000.0"


def test_two_torchrun_jobs_with_one_run_id_never_meet():
    program = (
        f"{PRELUDE}\nx[:] = int(os.environ['MASTER_PORT'])\ncomm.all_reduce(x)\nprint(x[-1], 'torch' in sys.modules)"
    )
    common = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "TORCHELASTIC_RUN_ID": "none",
        "MASTER_ADDR": uuid.uuid4().hex,
    }
    ranks = [{"RANK": rank, "LOCAL_RANK": rank, "MASTER_PORT": port} for rank in "01" for port in "12"]
    with started(([sys.executable, "-c", program], common | rank) for rank in ranks) as processes:
        assert [output_of(process) for process in processes] == ["2.0 False\n", "4.0 False\n"] * 2


def test_sbatch_alone_is_one_rank():
    program = "import plait; print(plait.comm.init().size)"
    assert run_python(program, env={"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) == "1\n"


def test_ranks_that_never_come_are_named():
    with pytest.raises(plait.comm.CommError, match="ranks 0, 2 did not join"):
        plait.comm.join(uuid.uuid4().hex, 1, 3, timeout=0.05)


def test_ranks_with_different_algorithms_do_not_start():
    program = "import os, plait; plait.comm.init(algorithm=['ring', 'nhr'][int(os.environ['PLAIT_RANK'])])"
    with python_ranks(2, program) as processes:
        for process in processes:
            message = process.communicate(timeout=60)[1].splitlines()[-1]
            assert all(part in message for part in ("disagree", "all_reduce=ring", "all_reduce=nhr"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_nothing_from_a_rank():
    stranger = """
import os, re, socket, time
while not (names := re.findall(r"@(plait/0/\\w+/0)\\n", open("/proc/net/unix").read())):
    time.sleep(0.01)
os.setuid(65534)
connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
connection.connect("\\0" + names[0])
print(connection.recv(4096))
"""
    rank = "import plait, uuid; plait.comm.join(uuid.uuid4().hex, 0, 2, timeout=60)"
    # In a namespace of its own, the only socket to be found is this rank's.
    script = '"$0" -c "$1" & "$0" -c "$2"; kill $!'
    if subprocess.run(["unshare", "-n", "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this system allows no network namespaces")
    with started([(["unshare", "-n", "sh", "-c", script, sys.executable, rank, stranger], {})]) as (process,):
        assert output_of(process) == "b''\n"


def test_bind_gives_each_rank_its_own_cores_once():
    if plait._native.system_info()["threads"] < 2:
        pytest.skip("it needs two cores")
    program = (
        "import os, plait; cpus = plait.comm.bind(); assert cpus == plait.comm.bind(); print(*os.sched_getaffinity(0))"
    )
    with python_ranks(2, program) as processes:
        first, second = (set(map(int, output_of(process).split())) for process in processes)
    assert not first & second
    assert first | second == os.sched_getaffinity(0)


BENCHMARKS = [
    ("all_reduce -d bfloat16 -o avg", 4 / 3),
    ("reduce -o prod -r 2 -d int8", 1),
    ("broadcast -r 1 --registered", 1),
    ("all_gather --registered", 2 / 3),
    ("gather -d half", 2 / 3),
    ("reduce_scatter -o max --registered", 2 / 3),
    ("scatter", 2 / 3),
    ("alltoall -d uint64", 2 / 3),
    ("sendrecv", 1),
]


def test_the_benchmark_has_nccl_tests_columns():
    first, *others = (f"bench comm {flags} --ranks 3 -b 96 -e 1M -f 64 -n 2".split() for flags, _ in BENCHMARKS)
    alone = run_plait(*first)
    assert alone.returncode == 0, alone.stderr
    # The others share one launch of their ranks.
    program = f"""
import runpy, sys
for sys.argv[1:] in {others}:
    try:
        runpy.run_module("plait", run_name="__main__")
    except SystemExit as ending:
        assert not ending.code, sys.argv
    print("next")
"""
    with python_ranks(3, program) as processes:
        launched, *_ = [output_of(process).split("next\n")[:-1] for process in processes]
    for (flags, factor), report in zip(BENCHMARKS, [alone.stdout, *launched], strict=True):
        rows = [line.split() for line in report.splitlines() if not line.startswith("#")]
        assert [(row[0], row[8], row[12]) for row in rows] == [(str(size), "0", "0") for size in (96, 6144, 393216)]
        time, algbw, busbw = map(float, rows[-1][5:8])
        assert (algbw, busbw) == pytest.approx((393.216 / time, factor * 393.216 / time), abs=0.02, rel=0.01), flags
        assert "# Out of bounds values : 0 OK" in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["all_reduse"], "OPERATION must be one of all_reduce"),
        (["all_reduce", "-d", "complex64"], "-d must be one of"),
        (["all_reduce", "-b", "2K", "-e", "1K"], "got 2048 and 1024"),
        (["reduce", "-r", "2"], "root must be from 0 to 1"),
    ],
)
def test_the_benchmark_names_a_bad_flag(arguments, message):
    assert message in error_line(run_plait("bench", "comm", *arguments))


FORBID_KERNEL_COPIES = """
import ctypes, platform, struct
number = {"x86_64": 310, "aarch64": 270}[platform.machine()]  # process_vm_readv
# A seccomp filter, as containers have: load the call's number, and if it is that one, fail with EPERM.
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
"""


HIDE_MEMORY = "import ctypes; ctypes.CDLL(None).prctl(4, 0); os.getuid() or os.setuid(65534)"


@pytest.mark.parametrize(
    ("restricted", "from_turn", "how"),
    [([], 0, ""), ([0], 0, "forbid"), ([0, 1], 0, "forbid"), ([0], 1, "forbid"), ([1], 1, "forbid"), ([0], 1, "hide")],
)
def test_large_copies_arrive_whether_or_not_the_kernel_may_make_them(restricted, from_turn, how):
    program = f"""{PRELUDE}
def of(rank, turn):
    return np.arange(100_002.0) * (rank + 1) + turn
for turn in range(3):
    if comm.rank in {restricted} and turn == {from_turn}:
        exec({HIDE_MEMORY if how == "hide" else FORBID_KERNEL_COPIES!r})
    both = np.empty(200_004)
    comm.all_gather(both, of(comm.rank, turn))
    assert np.array_equal(both, np.concatenate([of(0, turn), of(1, turn)]))
    comm.all_to_all(halves := np.empty(100_002), of(comm.rank, turn))
    assert np.array_equal(halves, np.concatenate([np.split(of(rank, turn), 2)[comm.rank] for rank in (0, 1)]))
    comm.broadcast(one := of(comm.rank, turn), root=turn % 2)
    assert np.array_equal(one, of(turn % 2, turn))
"""
    with python_ranks(2, program) as processes:
        assert [output_of(process) for process in processes] == ["", ""]


@pytest.mark.parametrize("setting", ["", "0"])
def test_the_kernel_makes_large_copies_unless_told_not_to(setting):
    kill_on_a_kernel_copy = FORBID_KERNEL_COPIES.replace("0x50001", "0x80000000")
    program = f"{PRELUDE}\nexec({kill_on_a_kernel_copy!r})\ncomm.broadcast(np.ones(30_000), root=0)"
    with python_ranks(2, program, PLAIT_COMM_KERNEL_COPY=setting) as processes:
        assert processes[1].wait(60) == (0 if setting else -signal.SIGSYS)


@pytest.mark.parametrize("block", [70_001, 2**20 + 3, 2**23 + 5])
def test_unaligned_and_uneven_blocks_arrive_by_each_way_of_copying(block):
    program = f"""{PRELUDE}
def of(rank, size):
    return np.random.default_rng(rank).integers(256, size=size + 1, dtype=np.uint8)[1:]
def room(size):
    return np.zeros(size + 3, np.uint8)[3:]
counts = [[5, {block}, 0], [{block} + 1, 0, 7], [1, 2, 3]]
theirs = [np.split(of(rank, sum(row)), np.cumsum(row))[comm.rank] for rank, row in enumerate(counts)]
own = counts[comm.rank]
out = room(sum(map(len, theirs)))
comm.all_to_all(out, of(comm.rank, sum(own)), send_counts=own, recv_counts=[*map(len, theirs)])
assert np.array_equal(out, np.concatenate(theirs))
comm.gather(out := room(3 * {block}) if comm.rank == 1 else None, of(comm.rank, {block}), root=1)
assert out is None or np.array_equal(out, np.concatenate([of(rank, {block}) for rank in range(3)]))
comm.scatter(out := room({block}), of(2, 3 * {block}) if comm.rank == 2 else None, root=2)
assert np.array_equal(out, np.split(of(2, 3 * {block}), 3)[comm.rank])
comm.broadcast(out := of(comm.rank, {block}), root=1)
assert np.array_equal(out, of(1, {block}))
"""
    with python_ranks(3, program) as processes:
        assert [output_of(process) for process in processes] == [""] * 3
