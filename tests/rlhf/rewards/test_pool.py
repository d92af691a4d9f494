"""Functions that raise, hang, crash, print and get signals."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from models.errors import UserError
from rlhf.packages import ROOT
from rlhf.plugins import pool, process

pytestmark = pytest.mark.slow

either_kind = pytest.mark.parametrize("define", ["def", "async def"])


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(pool, "_GRACE_S", 0.3)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


@either_kind
def test_missing_is_never_zero(judge, listed, define):
    source = f"""
    import sys
    {define} f(solution_str):
        number = int(solution_str[1:])
        if number == 20: raise KeyError("my fault")
        if number == 21: sys.exit(1)
        return [1, None, 0, float("nan"), float("inf"), 1e39, "1", {{"acc": 1}}][number - 10]
    """
    score = judge(source, fn=["plugin.py:f", "exact_match"])
    scores = score("w20", "w21", *(f"w{number}" for number in range(10, 18)))
    assert listed(scores.reward) == [None, None, 1, None, 0, None, None, None, None, None]
    assert scores.failed.tolist() == scores.reward.isnan().tolist()
    assert scores.first_error.startswith("a.jsonl, line 1: f: Traceback")
    assert 'plugin.py", line 5' in scores.first_error and scores.first_error.endswith("KeyError: 'my fault'")


def test_signal_alarm_works(judge, listed):
    source = """
    import signal, time
    def ring(*_): raise TimeoutError
    def f(solution_str):
        signal.signal(signal.SIGALRM, ring)
        try: signal.setitimer(signal.ITIMER_REAL, 0.01); time.sleep(600)
        except TimeoutError: return 1
    """
    assert listed(judge(source)("w7", "w7").reward) == [1, 1]


def test_an_alarm_left_behind_hits_no_other_sample(judge, listed):
    source = "import signal\ndef f(solution_str): return signal.alarm(600)"
    assert listed(judge(source)("w7", "w7").reward) == [0, 0]


def test_two_of_eight_calls_loop_for_ever(clock, judge, listed):
    """One process serves the other six while the first loops. The clock runs once both do."""
    source = """
    import glob, os
    from tests.rlhf.plugins.clock import hang
    def f(solution_str):
        if solution_str == "w8":
            os.mkdir(f"looping_{os.getpid()}")
            while len(glob.glob("looping_*")) < 2: pass
            hang()
        return 1
    """
    score = judge(source, timeout_s=0.1, processes=2)
    scores = score("w8", *["w7"] * 6, "w8")
    assert listed(scores.reward) == [None, *[1] * 6, None]
    assert "reward.timeout_s=0.1" in scores.first_error
    assert listed(score("w7").reward) == [1]


@either_kind
def test_queueing_does_not_count(clock, judge, define):
    source = f"from tests.rlhf.plugins.clock import spend\n{define} f(solution_str): spend(0.04); return 1"
    assert judge(source, timeout_s=0.2, concurrency=1)(*["w7"] * 16).reward.tolist() == [1] * 16


@either_kind
def test_a_crash_costs_its_own_sample(judge, listed, define):
    source = f"""
    import asyncio, os
    {define} f(solution_str):
        {"await asyncio.sleep(0)" if define != "def" else ""}
        if solution_str == "w20": os.kill(os.getpid(), 9)
        return int(solution_str[1:])
    """
    scores = judge(source, concurrency=4)(*(f"w{number}" for number in range(6, 46)))
    assert listed(scores.reward) == [None if number == 20 else number for number in range(6, 46)]
    assert "signal 9" in scores.first_error


@pytest.mark.parametrize("stall", ["await asyncio.sleep(600)", "hang()"])
def test_an_async_call_that_stalls_costs_its_own_sample(clock, judge, listed, stall):
    source = f"""
    import asyncio
    from tests.rlhf.plugins.clock import hang
    async def f(solution_str):
        if solution_str == "w8": {stall}
        return 1
    """
    scores = judge(source, timeout_s=0.1)("w7", "w8", "w7")
    assert listed(scores.reward) == [1, None, 1]
    assert "reward.timeout_s=0.1" in scores.first_error


def test_async_calls_fill_the_limit_on_one_lasting_loop(judge):
    source = """
    import asyncio
    barrier, inside = asyncio.Barrier(5), 0
    async def f(solution_str):
        global inside
        inside += 1
        await barrier.wait()
        seen, inside = inside, inside - 1
        return seen
    """
    score = judge(source, concurrency=5, processes=2)
    for _ in range(2):
        assert score(*["w7"] * 20).reward.max() == 5


@pytest.mark.parametrize(
    ("define", "fault", "message"),
    [
        ("def", "if len(completions) > 1: raise KeyError('only together')", "only together"),
        ("async def", "if len(completions) > 1: os._exit(3)", "status 3"),
        ("def", "if len(completions) > 1: hang()", "reward.timeout_s"),
        ("async def", "assert len(completions) > 1; raise KeyError('only together')", "only together"),
    ],
    ids=["raises", "crashes", "hangs", "refuses single samples too"],
)
def test_a_failure_of_the_whole_group_is_reported(clock, judge, listed, define, fault, message):
    source = f"""
    import os
    from tests.rlhf.plugins.clock import hang
    {define} f(completions):
        if "w9" not in completions:
            {fault}
        return [1] * len(completions)
    """
    scores = judge(source, [{"prompt": "w6"}] * 2, timeout_s=0.1)("w7", "w9", "w8", "w7", group=[0, 1, 0, 1])
    assert listed(scores.reward) == [None, 1, None, 1]
    assert message in scores.first_error


@pytest.mark.parametrize("fault", ["raise KeyError", "hang()"])
def test_the_response_that_breaks_a_batch_is_punished_and_the_rest_are_compared(clock, judge, listed, fault):
    source = f"""
    from tests.rlhf.plugins.clock import hang
    def f(completions):
        if "w8" in completions:
            {fault}
        return [sorted(completions).index(text) for text in completions]
    """
    assert listed(judge(source, on_failure=-1, timeout_s=0.1)("w9", "w8", "w6", "w7").reward) == [2, -1, 0, 1]


@either_kind
def test_a_forked_child_ends_where_it_leaves_the_function(judge, define):
    """With the status that Python would give it, since that is how a grader learns whether code ran."""
    source = f"""
    import os, sys
    ENDINGS = {{"w6": "pass", "w7": "assert False", "w8": "sys.exit(3)", "w9": "sys.exit('why')"}}
    {define} f(solution_str):
        if child := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            return {{"score": int(solution_str[1:]), "status": status}}
        exec(ENDINGS.get(solution_str, "sys.exit()"))
        return -1
    """
    scores = judge(source)(*(f"w{number}" for number in range(6, 12)))
    assert scores.reward.tolist() == list(range(6, 12))
    assert scores.parts["f/status"].tolist() == [0, 1, 3, 1, 0, 0]


def test_children_that_nobody_waits_for_answer_no_call(judge):
    source = """
    import os, time
    os.fork()
    def f(solution_str):
        if os.fork():
            time.sleep(0.005)
            return int(solution_str[1:])
        return -1
    """
    score = judge(source, processes=2)
    for _ in range(2):
        assert score(*(f"w{number}" for number in range(6, 46))).reward.tolist() == list(range(6, 46))


def test_what_a_function_does_to_its_streams_changes_no_reward(judge):
    act = "os.write(1, bytes(range(256))); sys.stdin.read(); sys.stdout.close(); os.chdir('/')"
    score = judge(f"import os, sys\ndef f(solution_str): {act}; return int(solution_str[1:])")
    assert score("w7", "w8", "w9").reward.tolist() == [7, 8, 9]


@pytest.mark.parametrize("ending", ["return 1", "hang()", "os._exit(1)"])
def test_detached_children_end_with_the_run(clock, judge, ending):
    source = f"""
    import os, subprocess
    from tests.rlhf.plugins.clock import hang
    def f(solution_str):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        orphan = "trap '' TERM HUP; sleep 600 >/dev/null & echo $!"
        orphan = subprocess.check_output(["setsid", "sh", "-c", orphan], text=True)
        with open("ids", "w") as file:
            print(child.pid, orphan, file=file)
        {ending}
    """
    score = judge(source, timeout_s=0.1)
    score("w7")
    children = Path("ids").read_text().split()
    if ending == "return 1":  # it may be a server that later calls use
        assert list(map(is_gone, children)) == [False, False]
    score.close()
    assert list(map(is_gone, children)) == [True, True]


def test_a_list_of_the_wrong_length_fails_its_batch(judge):
    scores = judge("def f(completions): return [1]")("w7", "w8")
    assert scores.failed.all() and "2 samples" in scores.first_error


def test_a_group_that_fails_once_is_still_compared_and_nobody_is_blamed(judge, listed):
    source = """
    faults = [KeyError("once")]
    def f(completions):
        assert len(completions) > 1
        if faults: raise faults.pop()
        return [sorted(completions).index(text) for text in completions]
    """
    assert listed(judge(source)("w9", "w8", "w6").reward) == [2, 1, 0]


def test_a_function_that_never_answers_is_given_up(clock, judge, monkeypatch):
    monkeypatch.setattr(pool, "GIVE_UP_AFTER", 2)
    source = "from tests.rlhf.plugins.clock import hang\ndef f(solution_str): print('called'); hang()"
    score = judge(source, fn=["plugin.py:f", "exact_match"], timeout_s=0.1)
    scores = score(*["w7"] * 100)
    score.close()
    assert scores.failed.all() and scores.parts["exact_match"].tolist() == [1] * 100
    assert Path("rewards.log").read_text() == "called\n" * 2


def test_a_plugin_broken_in_mid_run_gives_failures(judge):
    score = judge("import os\ndef f(solution_str): os.remove(__file__); os._exit(1)", retry_s=0)
    scores = score("w7", "w7")
    assert scores.failed.all() and scores.outages.tolist() == [False, True]  # it never saw the second
    assert "no Python file" in score("w7").first_error


def test_a_breakpoint_reaches_the_terminal_and_has_no_time_limit(judge, capfd):
    source = """
    import time
    def f(solution_str):
        time.sleep(0.2)
        breakpoint()
        return 4
    """
    typed, keyboard = os.pipe()
    os.write(keyboard, b"p solution_str * 2\ncontinue\n")
    os.close(keyboard)
    terminal = os.dup(0)
    os.dup2(typed, 0)
    try:
        assert judge(source, debug=True, timeout_s=0.1)("w7").reward.tolist() == [4]
    finally:
        os.dup2(terminal, 0)
        os.close(terminal)
        os.close(typed)
    assert "(Pdb) 'w7w7'" in capfd.readouterr().out


def test_an_import_that_hangs_is_refused(judge, monkeypatch):
    monkeypatch.setattr(pool, "IMPORT_LIMIT_S", 0.3)
    with pytest.raises(UserError, match="importing it took more than"):
        judge("import time; time.sleep(600)")


def test_prints_go_to_a_bounded_log(judge, capfd):
    score = judge("def f(solution_str): print(solution_str * 500_000); return 1")
    capfd.readouterr()
    assert score(*["w7"] * 20, "w8").reward.sum() == 21
    score.close()
    logs = sorted(Path().glob("rewards.log*"))
    assert [0 < log.stat().st_size <= process.LOG_BYTES for log in logs] == [True, True]
    assert logs[0].read_text().endswith("w8\n") and capfd.readouterr() == ("", "")


def test_signals_spare_the_process_but_not_its_children(judge):
    source = """
    import multiprocessing, os, signal, subprocess, time
    def sleep(begun): begun.set(); time.sleep(600)
    def f(solution_str):
        for number in signal.SIGINT, signal.SIGTERM: os.killpg(0, number)
        begun = multiprocessing.Event()
        forked = multiprocessing.Process(target=sleep, args=[begun])
        started = subprocess.Popen(["sleep", "600"])
        forked.start(); begun.wait(); forked.terminate(); started.terminate(); forked.join()
        return {"score": os.getpid(), "ends": forked.exitcode + started.wait()}
    """
    score = judge(source)
    first, second = score("w7"), score("w7")
    assert first.parts["f/ends"].item() == -2 * signal.SIGTERM
    assert first.reward.item() == second.reward.item()


def test_a_process_killed_between_steps_is_replaced(judge):
    score = judge("import os\ndef f(solution_str): return os.getpid()")
    pid = int(score("w7").reward)
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: is_gone(pid))
    replacement = int(score("w7").reward)
    score.close()
    assert replacement != pid and is_gone(replacement)


def test_processes_die_with_an_unguarded_script_even_when_stuck(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "import os, re, subprocess\n"
        "def f(solution_str):\n"
        "    print(os.getpid(), subprocess.Popen(['sleep', '600'], start_new_session=True).pid)\n"
        "    re.match('(a+)+$', 'a' * 99 + 'b')  # holds the GIL\n"
    )
    (tmp_path / "script.py").write_text(
        "from functools import partial\n"
        "from rlhf.plugins.pool import Pool, Source\n"
        "from rlhf.rewards.conventions.loading import load_function\n"
        "open('runs', 'a').write('x')\n"
        "pool = Pool([Source(partial(load_function, 'plugin.py:f'), 600, '')], 1, 1, None)\n"
        "pool.submit(0, ({'solution_str': ''}, 1)).result()\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, env=environment, stderr=-1) as script:
        try:
            plugin, child = map(int, script.stderr.readline().split())
        finally:
            script.kill()
    assert eventually(lambda: is_gone(plugin) and is_gone(child))
    assert (tmp_path / "runs").read_text() == "x"


def test_a_process_that_is_left_with_a_spinning_thread_is_replaced(clock, judge, listed):
    source = """
    import asyncio, os
    def spin():
        while True: pass
    async def f(solution_str):
        if solution_str == "w8": await asyncio.to_thread(spin)
        return os.getpid()
    """
    score = judge(source, timeout_s=0.3)
    first, failed = listed(score("w7", "w8").reward)
    assert failed is None and eventually(lambda: is_gone(int(first)))
    assert score("w7").reward.item() == score("w7").reward.item() != first
