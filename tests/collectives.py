"""Records each rank's collectives under Gloo, and says whether NCCL would have taken them.

Gloo matches messages by tag, lets each group run on threads of its own, and takes any CPU tensor. NCCL
matches by order alone, may hang unless all ranks launch on all their groups in one order, and takes only
contiguous GPU tensors of some types.
"""

import json
import os
import threading
import traceback
from collections import deque
from functools import cache, wraps
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

VARIABLE = "GLOO_RECORDED_IN"
_CALLERS = 16  # frames, which reach from the recorder through torch's wrappers to the caller
METHODS = {
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("allgather", "_allgather_base", "allgather_into_tensor_coalesced", "alltoall", "alltoall_base"),
    *("send", "recv", "recv_anysource", "monitored_barrier"),
}
ONLY_GLOO = {"recv_anysource", "monitored_barrier", "BAND", "BOR", "BXOR"}
DTYPES = {"int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64", "bool"}


class HostMemory(TorchFunctionMode):
    """Marks the storages that would be in host memory on a GPU machine.

    They are made without a device or with the text "cpu", or from such tensors alone. A `torch.device` stands
    for the GPU.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        name, device = function.__name__, kwargs.get("device")
        is_of_gpu = args and isinstance(args[0], torch.Tensor) and not on_host(args[0])
        if (is_of_gpu and name not in ("to", "cpu") and device is None) or not result.is_cpu:
            return result  # the usual case, which must be quick
        if name in ("to", "cpu"):
            places = ["cpu"] if name == "cpu" else [device, *args[1:]]
            device = next((each for each in places if isinstance(each, str | torch.device)), None)
            if device is not None and result is args[0] and on_host(result) != (device == "cpu"):
                result = result.clone()
        inputs = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if any(each.is_cpu and each.untyped_storage() is result.untyped_storage() for each in inputs):
            return result  # a view, or in place
        if device is None and not inputs:
            device = torch.utils._device.CURRENT_DEVICE or "cpu"
        if device == "cpu" or (device is None and all(map(on_host, inputs))):
            result.untyped_storage().on_host = True
        return result


def on_host(tensor):
    return tensor.is_cpu and getattr(tensor.untyped_storage(), "on_host", False)


def _from_host(function):
    """For what makes tensors behind the mode's back."""

    @wraps(function)
    def marking(*args, **kwargs):
        made = function(*args, **kwargs)
        (made.untyped_storage() if isinstance(made, torch.Tensor) else made._untyped_storage).on_host = True
        return made

    return marking


class Recorder:
    """From now on, appends this process's calls to a file."""

    def __init__(self, file, devices=True):
        """Following the `devices` slows every operation of torch's."""
        self._file, self._batch, self._gloo = Path(file).open("a", buffering=1), None, set()  # noqa: SIM115
        for owner in dist.ProcessGroup, torch._C._distributed_c10d.Backend:
            for name in METHODS & vars(owner).keys():
                setattr(owner, name, self._recording(name, getattr(owner, name)))
        dist.batch_isend_irecv = self._as_one(dist.batch_isend_irecv)
        dist.new_group = self._noting_gloo(dist.new_group)
        if devices:
            torch.from_numpy, torch.frombuffer = _from_host(torch.from_numpy), _from_host(torch.frombuffer)
            torch.storage._load_from_bytes = _from_host(torch.storage._load_from_bytes)
            HostMemory().__enter__()

    def _noting_gloo(self, new_group):
        def noting(*args, **kwargs):
            group = new_group(*args, **kwargs)
            if kwargs.get("backend") == "gloo":  # as it would be on a GPU too
                self._gloo.add(group)
            return group

        return noting

    def _as_one(self, start_all):
        def together(operations):
            self._batch = []
            try:
                return start_all(operations)
            finally:
                calls, self._batch = self._batch, None
                print(json.dumps(calls), file=self._file)

        return together

    def _recording(self, name, method):
        def recorded(group, *args, **kwargs):
            call = self._describe(name, group, [*args, *kwargs.values()])
            if self._batch is None:
                print(json.dumps([call]), file=self._file)
            else:
                self._batch.append(call | {"batched": True})
            return method(group, *args, **kwargs)

        return recorded

    def _describe(self, name, group, arguments):
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        options = next((each for each in arguments if type(each).__name__.endswith("Options")), None)
        frames = [(frame.f_code, line) for frame, line in islice(traceback.walk_stack(None), _CALLERS)]
        callers = [f"{code.co_filename}:{line}" for code, line in frames if code.co_filename != __file__]
        call = {"name": name, "group": _identity(group), "rank": group.rank(), "size": group.size()}
        call |= {"gloo": group in self._gloo, "at": next((at for at in callers if "/torch/" not in at), "")}
        call |= {"starting": any("communicators.py" in at for at in callers)}
        call |= {"thread": threading.current_thread().name, "root": getattr(options, "rootRank", None)}
        call |= {"reduction": options.reduceOp.op.name if hasattr(options, "reduceOp") else None}
        call |= {"dtypes": sorted({str(each.dtype).removeprefix("torch.") for each in tensors})}
        # torch puts a pickled object wherever the group's back end needs it.
        call |= {"on_host": any(map(on_host, tensors)) and not any("_object" in x.co_name for x, _ in frames)}
        call |= {"dense": all(each.is_contiguous() for each in tensors)}
        call |= {"counts": [each.numel() for each in tensors]}
        if name in ("send", "recv"):
            call["peer"] = arguments[1]
        if name == "alltoall_base":
            call["received"], call["sent"] = map(_split, tensors, arguments[2:4], [group.size()] * 2)
        return call


def _split(tensor, rows, ranks):
    width = tensor.shape[1:].numel()
    return [int(each) * width for each in rows or [len(tensor) // ranks] * ranks]


@cache
def _described(group):
    return f"{group.group_desc} {group.group_name} {dist.get_process_group_ranks(group)}"


def _identity(group):
    """Engines on workers of their own are a world apart, whose groups have the same names."""
    from megatron.core import parallel_state

    if not isinstance(group, dist.ProcessGroup):
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        return next((f"link {each.name}" for each in owners if type(each).__name__ == "WeightLink"), "link")
    world = "trainers" if parallel_state.is_initialized() else "engines"
    return f"{world} {_described(group)}"


class Fault(AssertionError):
    pass


def check(folder):
    """Raises what NCCL would refuse, or could hang on, in the records of all the ranks."""
    records = [
        list(map(json.loads, file.read_text().splitlines())) for file in sorted(Path(folder).iterdir())
    ]
    assert len(records) > 1 and all(records), "the ranks were not recorded"
    if found := sorted({each for launches in records for each in _refusals(launches)}) or _disorder(records):
        raise Fault(found)


def record_where_asked():
    """For a Ray worker. A run passes `GLOO_*` on to its workers, which then join their world."""
    join = dist.init_process_group

    def recording(*args, **kwargs):
        if folder := os.environ.get(VARIABLE):
            Recorder(Path(folder, str(os.getpid())))
        return join(*args, **kwargs)

    dist.init_process_group = recording


def _refusals(launches):
    calls = [call for launch in launches for call in launch if not call["gloo"]]
    connected = {call["group"] for call in calls if call["starting"]}
    for call in calls:
        reasons = {
            "a tensor in host memory": call["on_host"],
            "a tensor with gaps": not call["dense"],
            f"the types {call['dtypes']}": not DTYPES.issuperset(call["dtypes"]) or len(call["dtypes"]) > 1,
            "an operation that NCCL lacks": ONLY_GLOO & {call["name"], call["reduction"]},
            "a second thread": call["thread"] != calls[0]["thread"],
            # A send outside a batch gets a communicator for its two ranks alone.
            "a communicator that was not made at the start": call["size"] > 1
            and call["group"].startswith("trainers")
            and (call["group"] not in connected or ("peer" in call and "batched" not in call)),
        }
        yield from (f"{call['name']} at {call['at']}: {reason}" for reason, holds in reasons.items() if holds)


def _disorder(records):
    """Plays the records as if each launch waited for its peers', which is the worst that NCCL may do."""
    queues = [deque(map(list, launches)) for launches in records]
    while any(queues):
        waiting = [call for queue in queues if queue for call in queue[0]]
        met = next(filter(None, (_meeting(call, waiting) for call in waiting)), None)
        if met is None:
            return [f"a hang: {_told(waiting)}"]
        if not _agree(met):
            return [f"a mismatch: {_told(met)}"]
        for queue in filter(None, queues):
            queue[0] = [call for call in queue[0] if not any(call is each for each in met)]
            if not queue[0]:
                queue.popleft()
    return []


def _meeting(call, waiting):
    """The calls that end together with this one, if all have been launched."""
    in_group = [each for each in waiting if each["group"] == call["group"]]
    if "peer" not in call:
        members = [each for each in in_group if "peer" not in each]
        return sorted(members, key=lambda each: each["rank"]) if len(members) == call["size"] else None
    # Between two ranks the first send meets the first receive.
    ends = ("send", call["rank"], call["peer"]), ("recv", call["peer"], call["rank"])
    pair = [next((x for x in in_group if (x["name"], x["rank"], x.get("peer")) == end), None) for end in ends]
    return pair if call["name"] == "send" and all(pair) else None


def _agree(calls):
    def same(*fields):
        return all(call[field] == calls[0][field] for call in calls for field in fields)

    if "peer" in calls[0]:
        return same("dtypes", "counts")
    if not same("name", "dtypes", "reduction", "root"):
        return False
    if "sent" in calls[0]:
        return all(a["sent"][b["rank"]] == b["received"][a["rank"]] for a in calls for b in calls)
    return calls[0]["name"] in ("gather", "scatter") or same("counts")


def _told(calls):
    return "; ".join("{name} {dtypes} {counts} by rank {rank} of {group} at {at}".format(**x) for x in calls)
