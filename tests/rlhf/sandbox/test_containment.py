"""Programs that misbehave, under each local back end. Each would stop by itself, well short of any harm."""

import asyncio
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import rlhf
from rlhf.sandbox.folder import NOBODY, is_root
from tests.rlhf.sandbox.boxes import processes_with, python, run

LIMITS = {"timeout_s": 25, "memory_mb": 64, "max_processes": 12, "disk_mb": 4, "output_kb": 16}
PRELUDE = """
import os, time
end = time.monotonic() + 30
def spin():
    while time.monotonic() < end: pass
def children(count, work):
    for _ in range(count):
        if not os.fork():
            os.setsid(); work(); os._exit(0)
"""
BOMBS = {
    "loop": ("spin()", "time"),
    "sleep": ("time.sleep(30)", "time"),
    "loops in children": ("children(4, spin); time.sleep(30)", "time"),
    "forks": (
        """
for _ in range(7):
    while time.monotonic() < end:
        try: os.fork(); break
        except OSError: pass
spin()""",
        "time",
    ),
    "memory in children": (
        "children(6, lambda: (b'x' * (30 << 20), time.sleep(30))); time.sleep(30)",
        "memory",
    ),
    "shared memory": (
        "import mmap; m = mmap.mmap(-1, 128 << 20); m[::4096] = bytes(1 << 15); time.sleep(30)",
        "memory",
    ),
    "one file": ("open('a', 'wb').write(bytes(16 << 20))", "disk"),
    "many files": (
        "[open(f'{os.environ['TMPDIR']}/{n}', 'wb').write(bytes(1 << 20)) for n in range(16)]",
        "disk",
    ),
    "empty files": ("[open(str(n), 'w').close() for n in range(1100)]", "disk"),
    "deleted files": (
        """
files = [open(str(n), 'wb', 0) for n in range(16)]
[(os.unlink(file.name), file.write(bytes(1 << 20))) for file in files]
time.sleep(30)""",
        "disk",
    ),
    "output": ("[os.write(1, b'x' * 65536) for _ in range(1000)]", "output"),
    "errors": ("os.write(2, b'x' * 16385)", "output"),
}


@pytest.mark.slow
def test_each_bomb_is_stopped_at_its_limit_and_leaves_no_process(backend):
    marker = uuid.uuid4().hex

    async def outcome(program, limit):
        options = LIMITS | ({"timeout_s": 0.3} if limit == "time" else {})
        async with rlhf.Sandbox(backend=backend, **options) as box:
            result = await box.run([*python(PRELUDE + program), marker])
        assert max(len(result.stdout), len(result.stderr)) <= 16 << 10
        return result.limit, result.exit_code

    async def main():
        return await asyncio.gather(*(outcome(*each) for each in BOMBS.values()))

    outcomes = dict(zip(BOMBS, asyncio.run(main()), strict=True))
    assert outcomes == {name: (limit, 137) for name, (_, limit) in BOMBS.items()}
    assert not processes_with(marker)


def test_a_process_is_refused_memory_and_children_past_its_limits(backend):
    program = """
try: b'x' * (128 << 20)
except MemoryError: print('no memory')
try: os.memfd_create('unmeasured')
except OSError: print('no memfd')
shared = b'x' * (30 << 20)  # counts once, though every child has it
try:
    for count in range(1, 40): children(1, lambda: time.sleep(30))
except OSError: print(count)
time.sleep(0.15)"""
    marker = uuid.uuid4().hex
    result = run([*python(PRELUDE + program), marker], backend=backend, **LIMITS)
    assert (result.stdout, result.limit) == ("no memory\nno memfd\n12\n", None)
    assert not processes_with(marker)


def test_memory_that_ended_processes_have_shared_is_not_held_against_the_rest():
    """The two readings of one poll, between which the children end."""
    program = "import os, sys, time; shared = b'x' * (30 << 20)\n"
    program += "[os.fork() or (sys.stdin.read(), os._exit(0)) for _ in range(4)]\n"
    program += "print(flush=True); [os.wait() for _ in range(4)]; print(flush=True); time.sleep(30)"
    check = f"""
import subprocess, sys
from rlhf.sandbox.processes import Descendants
descendants = Descendants()
parent = subprocess.Popen([sys.executable, "-Sc", {program!r}], stdin=-1, stdout=-1)
parent.stdout.readline()
print(descendants.usage().resident_bytes >> 20, descendants.proportional_bytes() >> 20)
parent.stdin.close(), parent.stdout.readline()
print(descendants.proportional_bytes() >> 20)
descendants.kill()"""
    resident, before, after = map(int, subprocess.check_output([sys.executable, "-c", check]).split())
    assert resident >= 5 * 30 and 30 <= before < 60 and 30 <= after < 60


def test_threads_count_as_processes(backend):
    program = "import _thread; _thread.stack_size(1 << 16)\n"
    program += "for _ in range(40): _thread.start_new_thread(time.sleep, (30,))\ntime.sleep(30)"
    result = run(python(PRELUDE + program), backend=backend, **LIMITS)
    assert result.limit == "processes" or "RuntimeError" in result.stderr


def test_waiting_for_a_core_does_not_count_as_time(backend):
    """Beside four others on one core, a command takes longer than its limit by the clock."""
    pin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
    work = pin + "import time; began = time.monotonic()\nwhile time.process_time() < 0.2: pass\n"
    with ExitStack() as stack:
        for _ in range(4):
            rival = stack.enter_context(subprocess.Popen([sys.executable, "-Sc", pin + PRELUDE + "spin()"]))
            stack.callback(rival.kill)
        work += "while time.monotonic() < began + 0.7: os.sched_yield()"
        assert run(python(work), backend=backend, timeout_s=0.6).exit_code == 0


def test_a_full_or_locked_sandbox_can_be_tidied_and_is_removed(backend):
    async def main():
        async with rlhf.Sandbox(backend=backend, disk_mb=1) as box:
            assert (await box.run("for n in 1 2 3; do head -c 600000 /dev/zero > $n; done")).limit == "disk"
            assert (await box.run("rm 1 2; rm -f 3; chmod 0 .")).limit in (None, "disk")
            assert (await box.run("echo a > b; cat b")).stdout == "a\n"
        async with rlhf.Sandbox(backend=backend) as box:
            nest = "import os\nfor _ in range(2100): os.mkdir('a'); os.chdir('a')\nos.chmod('.', 0)"
            assert (await box.run(python(nest))).limit == "disk"

    asyncio.run(main())
    assert not list(Path(tempfile.gettempdir()).glob(f"rlhf-sandbox-*-{os.getpid()}-*"))


def test_nothing_outside_can_be_read_changed_reached_or_signalled(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "hidden")
    (secret := tmp_path / "config.yaml").write_text("hidden")
    secret.chmod(0o666)
    abstract = f"\0{uuid.uuid4().hex}"
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        named = stack.enter_context(socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX))
        (tmp_path / "s").chmod(0o777)
        unnamed = stack.enter_context(socket.create_server(abstract, family=socket.AF_UNIX))
        attempts = [
            f"open({str(secret)!r})",
            f"open({str(secret)!r}, 'a')",
            f"os.truncate({str(secret)!r}, 0)",
            f"os.link({str(secret)!r}, 'link')",
            f"open({rlhf.__file__!r})",
            "open(os.__file__, 'a')",
            "open('/new', 'w')",
            f"open('/proc/{os.getpid()}/environ')",
            f"os.kill({os.getpid()}, 0)",
            f"socket().connect({tcp.getsockname()})",
            f"socket(proto=IPPROTO_MPTCP).connect({tcp.getsockname()})",
            f"socket().sendto(b'x', MSG_FASTOPEN, {tcp.getsockname()})",
            f"(s := socket(type=SOCK_DGRAM), s.connect({udp.getsockname()}), s.send(b'x'), s.send(b'x'))",
            f"(socket(type=SOCK_DGRAM).sendto(b'x', {udp.getsockname()}), os.close(-1))",
            f"socket(AF_UNIX).connect({named.getsockname()!r})",
            f"socket(AF_UNIX).connect({abstract!r})",
            "__import__('resource').prlimit(os.getppid(), 0, (9, 9))",
            "os.unshare(os.CLONE_NEWUSER)",
        ]
        program = f"""
import os
from _socket import *
for attempt in {attempts}:
    try: eval(attempt); print(attempt)
    except OSError: pass
print(*sorted(os.environ.keys() - {{"GIT_CONFIG_NOSYSTEM"}}))"""
        result = run(python(program), backend=backend)
        assert not select.select([tcp, udp, named, unnamed], [], [], 0)[0]
    assert result.stdout == "HOME LANG OMP_NUM_THREADS PATH PWD PYTHONHASHSEED TMPDIR TZ\n"
    assert secret.read_text() == "hidden"


def test_no_attribute_of_a_file_or_a_process_outside_can_be_changed(backend, tmp_path):
    """Both belong to the user that the command runs as. It may read the file, through a mount."""
    user = NOBODY if is_root() else os.getuid()
    (file := tmp_path / "key").write_text("")
    os.chown(file, user, -1)

    def attributes():
        process, status = psutil.Process(other.pid), file.stat()
        scheduling = (
            process.nice(),
            process.ionice(),
            process.cpu_affinity(),
            os.sched_getscheduler(other.pid),
        )
        return status.st_ctime_ns, status.st_mode, *scheduling, Path(f"/proc/{other.pid}/limits").read_text()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=user) as other:
        before = attributes()
        program = f"""
import fcntl, os, resource, subprocess
file, pid = {str(file)!r}, {other.pid}
calls = [(fcntl.ioctl, os.open(file, os.O_RDONLY), 0x40086602, (0x80040).to_bytes(8, 'little'))]  # chattr +d
for each in file, os.open(file, os.O_RDONLY):
    calls += [(os.chmod, each, 0o777), (os.chown, each, -1, os.getgid()), (os.utime, each)]
    calls += [(os.setxattr, each, 'user.a', b'')]
calls += [(os.setpriority, os.PRIO_PROCESS, pid, 19), (resource.prlimit, pid, resource.RLIMIT_NOFILE, (9, 9))]
calls += [(os.sched_setaffinity, pid, [min(os.sched_getaffinity(0))])]
calls += [(os.sched_setscheduler, pid, os.SCHED_IDLE, os.sched_param(0))]
calls += [(subprocess.call, ['ionice', '-c3', '-p', str(pid)])]
for function, *arguments in calls:
    try: function(*arguments)
    except OSError: pass"""
        assert run(python(program), backend=backend, mounts=[str(file)]).exit_code == 0
        assert attributes() == before


def test_one_sandbox_cannot_read_another(backend):
    async def main():
        async with rlhf.Sandbox({"own": "x"}, backend=backend), rlhf.Sandbox(backend=backend) as other:
            folders = Path(tempfile.gettempdir()).glob(f"rlhf-sandbox-*-{os.getpid()}-*")
            (path,) = [each for folder in folders for each in folder.glob("work/own")]
            assert (await other.run(["cat", path])).exit_code == 1

    asyncio.run(main())


def test_a_cancelled_command_has_ended_when_the_cancellation_arrives(backend):
    marker = uuid.uuid4().hex

    async def main():
        async with rlhf.Sandbox(backend=backend, timeout_s=60) as box:
            program = PRELUDE + "children(2, lambda: time.sleep(30)); time.sleep(30)"
            task = asyncio.create_task(box.run([*python(program), marker]))
            while len(processes_with(marker)) < 3:
                await asyncio.sleep(0.05)
            task.cancel()
            await asyncio.wait([task])
            assert not processes_with(marker)

    asyncio.run(main())


def test_a_killed_caller_leaves_no_process_and_no_file(backend, tmp_path):
    marker = uuid.uuid4().hex
    command = [*python(PRELUDE + "children(3, lambda: time.sleep(30)); open('ready', 'w'); spin()"), marker]
    (tmp_path / "caller.py").write_text(
        f"from tests.rlhf.sandbox.boxes import run; run({command}, backend={backend!r}, timeout_s=60)"
    )
    env = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(rlhf.__file__).parents[1])}
    with subprocess.Popen([sys.executable, tmp_path / "caller.py"], env=env, process_group=0) as caller:
        while not list(tmp_path.glob("*/work/ready")):
            assert caller.poll() is None
            time.sleep(0.02)
        os.killpg(caller.pid, signal.SIGKILL)
    deadline = time.monotonic() + 20
    while processes_with(marker) or list(tmp_path.glob("rlhf-sandbox-*")):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.skipif(not is_root(), reason="the tests above have run as an ordinary user")
def test_the_same_holds_for_an_ordinary_user(backend):
    """The user gets a view of the machine in which our Python is not behind root's closed home."""
    root, user = Path(rlhf.__file__).parents[1], "4242"
    view = ["bwrap", "--dev-bind", "/", "/", "--perms", "1777", "--tmpfs", "/tmp", "--tmpfs", Path.home()]
    for path in sys.base_prefix, sys.prefix, root:
        view += ["--perms", "755", "--dir", path, "--bind", path, path]
    view += [
        "--cap-add",
        "ALL",
        "setpriv",
        "--reuid",
        user,
        "--regid",
        user,
        "--clear-groups",
        "--inh-caps=-all",
    ]
    if subprocess.run([*view, "true"]).returncode:
        pytest.skip("root cannot mount here")
    tests = [
        "--confcutdir",
        Path(__file__).parent,
        __file__,
        "-k",
        f"(bomb or refused or locked or outside) and {backend}",
    ]
    ended = subprocess.run(
        [*view, sys.executable, "-B", "-m", "pytest", "-qrs", "-p", "no:cacheprovider", *tests],
        env={"PATH": os.environ["PATH"], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=root,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "5 passed" in ended.stdout, ended.stdout
