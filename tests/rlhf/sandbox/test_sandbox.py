"""`rlhf.Sandbox` as users call it, on each back end."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import rlhf
from rlhf.config.sandbox import SandboxSettings
from rlhf.sandbox import box as module
from rlhf.sandbox.command import Result
from tests.rlhf.sandbox.boxes import fusion_server, python, require, run


def test_commands_get_their_input_and_share_files_until_the_block_ends(any_backend):
    files = {"src/main.py": "import sys; print(2 * int(input())); sys.exit('déjà')", "data": b"\xff"}

    async def main():
        async with rlhf.Sandbox(files, backend=any_backend, env={"GREETING": "hi"}) as box:
            assert await box.run(["python", "src/main.py"], stdin="3\n") == Result(1, "6\n", "déjà\n")
            assert await box.run("echo $GREETING > src/new; cat data; kill -TERM $$") == Result(143, "�", "")
            await box.write("src/main.py", "replaced")
            assert (await box.run("cat src/*")).stdout == "replacedhi\n"
            assert (await box.read("src/new"), await box.read_bytes("./data")) == ("hi\n", b"\xff")
            with pytest.raises(FileNotFoundError):
                await box.read("absent")
            assert (await box.run(["absent"])).exit_code == 127
        with pytest.raises(rlhf.UserError):
            await box.run("true")

    asyncio.run(main())
    assert not list(Path(tempfile.gettempdir()).glob(f"rlhf-sandbox-*-{os.getpid()}-*"))


def test_large_input_arrives_whole_and_need_not_be_read(backend):
    text = "0123456789" * 90_000
    assert run(["cat", "/dev/stdin"], text, backend=backend) == Result(0, text, "")
    assert run(["true"], text, backend=backend) == Result(0, "", "")


def test_reading_and_writing_follow_no_link_out_of_the_sandbox(any_backend, tmp_path):
    (secret := tmp_path / "secret").write_text("kept")

    async def main():
        async with rlhf.Sandbox(backend=any_backend) as box:
            assert not (
                await box.run(f"ln -s {secret} file && ln -s {tmp_path} folder && mkfifo pipe")
            ).exit_code
            for name in "file", "folder/secret", "pipe":
                with pytest.raises(OSError):
                    await box.read(name)
            for name in "../secret", str(secret), "":
                with pytest.raises(ValueError):
                    await box.write(name, "lost")
            await box.write("file", "new")
            assert await box.read("file") == "new"
            if not box.settings.is_remote:
                with pytest.raises(OSError):
                    await box.write("folder/secret", "lost")

    asyncio.run(main())
    assert secret.read_text() == "kept"


def test_mounts_are_read_only_and_the_network_is_there_if_asked_for(backend, tmp_path):
    (shown := tmp_path / "shown").mkdir(0o777)
    (shown / "file").write_text("seen\n")
    (shown / "file").chmod(0o666)
    (tmp_path / "hidden").write_text("unseen\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = f"cat {shown}/file {tmp_path}/hidden; echo x >> {shown}/file; "
        script += f"echo -n hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        result = run(script, backend=backend, mounts=[str(shown)], network=True)
        assert (result.exit_code, result.stdout, (shown / "file").read_text()) == (0, "seen\n", "seen\n")
        assert server.accept()[0].recv(9) == b"hello"


def test_an_image_takes_the_place_of_the_machines_programs(tmp_path):
    (image := tmp_path / "image").mkdir()
    libraries = subprocess.run(["ldd", "/bin/sh"], capture_output=True, text=True).stdout.split()
    for path in ["/bin/sh", *(word for word in libraries if word.startswith("/"))]:
        (image / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, image / path[1:])
    (image / "etc").mkdir()
    (image / "etc/own").write_text("")
    result = run(
        ["/bin/sh", "-c", "echo /bin/* /etc/*; echo > /etc/own"],
        backend=require("bubblewrap"),
        root=str(image),
        mounts=["/etc/group"],
    )
    assert (result.stdout, result.exit_code) == ("/bin/sh /etc/group /etc/own\n", 2)


def test_output_is_the_same_each_time(backend):
    program = "import os; print(object(), set('abcdefgh'), os.getcwd(), os.environ['TMPDIR']); import absent"

    async def output():
        async with rlhf.Sandbox({"main.py": program}, backend=backend) as box:
            result = await box.run("python main.py")
            return box.without_temporary_paths(result.stdout + result.stderr)

    assert "ModuleNotFoundError" in (first := asyncio.run(output()))
    assert asyncio.run(output()) == first


def test_a_sandbox_between_commands_holds_no_process_and_no_descriptor(backend):
    async def main():
        async with rlhf.Sandbox(backend=backend) as first:
            await first.run("true")
            before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
            boxes = [await rlhf.Sandbox({"n": str(n)}, backend=backend).__aenter__() for n in range(300)]
            assert (await boxes[123].run("cat n")).stdout == "123"
            assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208
            await asyncio.gather(*(box.__aexit__() for box in boxes))

    asyncio.run(main())


def test_a_servers_failures_are_outages_which_lose_no_file():
    broken = {"status": "Failed", "run_result": {"status": "Finished", "return_code": 127, "stdout": ""}}
    failures = [
        (502, {}),
        (200, {"status": "SandboxError", "message": "no cgroup"}),
        (200, []),
        (200, broken),
    ]

    async def main():
        async with rlhf.Sandbox({"a": "1"}, backend=server.url.replace("//", "//me:hidden@")) as box:
            server.failures = list(failures)
            for _ in failures:
                with pytest.raises(rlhf.Outage) as outage:
                    await box.run("cat a")
                assert "hidden" not in str(outage.value)
            assert (await box.run("cat a")).stdout == "1"

    with fusion_server() as server:
        asyncio.run(main())
    with pytest.raises(rlhf.UserError, match=r"sandbox\.backend"):
        module.working_backend(SandboxSettings(backend=server.url))


def test_limits_hold_on_a_server_too():
    with fusion_server() as server:
        assert run("sleep 20", backend=server.url, timeout_s=0.2).timed_out
        assert run("seq 9999", backend=server.url, output_kb=1).limit == "output"
        assert run("head -c 2000000 /dev/zero > a", backend=server.url, disk_mb=1).limit == "disk"


def test_auto_takes_the_next_back_end_and_without_any_says_what_to_install(tmp_path):
    require("landlock")
    program = """if True:
        import asyncio, rlhf
        async def main(**options):
            async with rlhf.Sandbox(**options) as box:
                print((await box.run("echo ran")).stdout)
        asyncio.run(main())
        asyncio.run(main(root="."))"""
    env = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(Path(rlhf.__file__).parents[1])}
    ended = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, cwd=tmp_path
    )
    assert ended.stdout.strip() == "ran"
    assert "UserError: sandbox.backend" in ended.stderr
    assert "apt install bubblewrap" in ended.stderr


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"backend": "docker"}, "backend"),
        ({"memory": 5}, "memory"),
        ({"timeout_s": 0}, "timeout_s"),
        ({"env": {"A=B": "c"}}, "env"),
        ({"env": {"A": "b\0--share-net"}}, "env"),
        ({"mounts": ["/absent"]}, "mounts"),
        ({"mounts": [tempfile.gettempdir()]}, "mounts"),
        ({"root": "/absent"}, "root"),
        ({"backend": "landlock", "root": "/"}, "root"),
        ({"backend": "http://127.0.0.1:1", "network": True}, "network"),
    ],
)
def test_a_bad_option_is_refused_by_its_key(options, key):
    with pytest.raises(rlhf.UserError, match=rf"sandbox\.{key}"):
        run(python(""), **options)


@pytest.mark.parametrize("command", [[], "a\0b", "x" * 200_000], ids=["empty", "null", "long"])
def test_an_impossible_command_is_no_outage(command):
    with pytest.raises(ValueError):
        run(command)
