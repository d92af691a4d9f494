"""Processes that start with the libraries imported.

Importing them takes a quarter of a minute, and the tests start hundreds of ranks, workers and controllers.
So one server imports them, and forks.
"""

import atexit
import gc
import importlib.metadata
import json
import os
import runpy
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from contextlib import suppress
from functools import cache, partialmethod
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXECUTABLE = "FORKS_EXECUTABLE"  # the variable that gives a fork another `sys.executable`
_INHERITED = dict(os.environ)  # before any test has changed it
# What a controller, a worker or a rank would import as it runs.
_PRELOADED = (
    *("rlhf.cli", "rlhf.ppo", "rlhf.api", "rlhf.supervised.methods", "models.llama.model"),
    *("tests.oracle", "tests.ranks", "workers.training.communicators", "workers.cpu.engine_worker"),
    *("pydantic.v1", "pyarrow.json", "ray.dag", "ray._common.usage.usage_lib"),
    *("megatron.core.optimizer", "megatron.core.dist_checkpointing.strategies.torch"),
    *("megatron.core.models.gpt.experimental_attention_variant_module_specs", "megatron.core.models.mimo"),
    *("vllm.entrypoints.openai.cli_args", "vllm.model_executor.models.llama", "vllm.v1.core.sched.scheduler"),
    *("vllm.v1.attention.backends.cpu_attn", "vllm.v1.worker.cpu_model_runner"),
    *("vllm.distributed.elastic_ep.elastic_execute", "vllm.model_executor.models.qwen3_5"),
    *("transformers.models.qwen3_5.modeling_qwen3_5", "ray._common.pydantic_compat"),
    *("vllm.plugins.lora_resolvers.filesystem_resolver", "vllm.plugins.lora_resolvers.hf_hub_resolver"),
)


class Server:
    """`subprocess.run([*python, ARGUMENT...], env=environment)` runs a script, a `-m` module or `-c` code.

    A fork cannot show what a program imports, and is no child of the process that asked for it.
    """

    def __init__(self):
        import ray

        from workers.cluster.connection import private_environment

        self._temporary = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")  # short, for Unix sockets
        self.folder = folder = Path(self._temporary.name)
        self.python = [sys.executable, "-SP", str(ROOT / "tests/stand_in.py"), str(folder / "forks")]
        self.environment = _INHERITED | private_environment(folder)
        self.environment |= {
            "HF_HOME": _INHERITED.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{_INHERITED['PATH']}",
            "PYTHONPATH": str(ROOT),
        }
        # What the libraries read on import, and so must have in the server.
        self.environment |= {
            **{"CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": "1", "HUMMING_DISABLE_PARALLEL_BUILD": "1"},
            **{"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"},
            **{"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            **{"RAY_TMPDIR": str(folder), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()},
        }
        worker = [*self.python, str(Path(ray.__file__).parent / "_private/workers/default_worker.py")]
        (folder / "worker.py").write_text(
            f"import os, sys\nos.execv({sys.executable!r}, {worker} + sys.argv[1:])"
        )
        with socket.create_server(self.python[-1], family=socket.AF_UNIX) as listener:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.forks", folder, str(listener.fileno())],
                env=self.environment,
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )
        atexit.register(self._close)

    def _close(self):
        self.process.communicate(timeout=60)
        self._temporary.cleanup()


server = cache(Server)  # this process's, started on first use


def fork_rays_workers(folder):
    """Ray's nodes that this process starts from now on get their workers from the server in this folder."""
    from ray._private.parameter import RayParams

    RayParams.__init__ = partialmethod(RayParams.__init__, worker_path=f"{folder}/worker.py")


def _preload(folder):
    from workers.processes import _import_libraries

    gc.disable()
    # Each of an engine's searches for vLLM's plugins would read every installed package's metadata.
    importlib.metadata.entry_points = importlib.metadata.entry_points().select
    _import_libraries(is_trainer=True, has_engine=True)
    for name in _PRELOADED:
        importlib.import_module(name)
    # The cores are all busy, and on tiny tensors a second thread costs more than it computes.
    sys.modules["torch"].set_num_threads = lambda _: None
    sys.modules["torch.xpu"].manual_seed_all = lambda _: None  # it would format its stack, for later
    sys.modules["torch"].default_generator.manual_seed(0)
    importlib.import_module("tests.collectives").record_where_asked()
    fork_rays_workers(folder)
    # Hydra finds its plugins and builds its parser on first use.
    sys.modules["rlhf"].load_config(["model.path=none", "algorithm=grpo"])
    for finalizer in weakref.finalize._registry:  # or each fork would end by unregistering torch's operators
        finalizer.atexit = isinstance(finalizer.peek()[0], tempfile.TemporaryDirectory)
    gc.freeze()  # a collection would copy every page that the server shares
    gc.enable()


def _reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve(listener):
    """Until standard input closes. Only the forks return, each with the connection to its stand-in."""
    signal.signal(signal.SIGCHLD, _reap)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        caller, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return caller
        caller.close()
    os._exit(0)


def _become(caller):
    for stream, given in enumerate(socket.recv_fds(caller, 1, 3)[1]):
        os.dup2(given, stream)
        os.close(given)
    argv, environment, folder = json.loads(caller.makefile().readline())
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also where the tests run under nohup
    sys.path[:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    private = sys.modules["ray._private"]  # Ray reads the visible GPUs on import
    private.worker.global_worker.original_visible_accelerator_ids = (
        private.utils.get_visible_accelerator_ids()
    )
    sys.executable = environment.get(EXECUTABLE, sys.executable)
    caller.sendall(b"%d\n" % os.getpid())
    descriptor = caller.detach()  # stays open to the very end, which is what the stand-in waits for

    def follow_the_stand_in():
        try:
            os.read(descriptor, 1)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=follow_the_stand_in, daemon=True).start()
    status = _status_of(*argv)
    # As the interpreter ends, short of taking a million shared objects apart.
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    os.write(descriptor, b"%d" % status)
    os._exit(status)


def _status_of(first, *rest):
    sys.argv = list(rest) if first in ("-m", "-c") else [first, *rest]
    try:
        if first == "-m":
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            exec(rest[0], {"__name__": "__main__"})
        else:
            runpy.run_path(first, run_name="__main__")
    except SystemExit as error:
        if not isinstance(error.code, str):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    _preload(sys.argv[1])
    _become(_serve(socket.socket(fileno=int(sys.argv[2]))))
