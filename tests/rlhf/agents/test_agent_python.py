"""`agent.python`: the user's loop under an interpreter that has none of our dependencies."""

import pytest

import rlhf
from tests.rlhf.agents.playing import PLUGINS, played
from tests.rlhf.agents.scripts import END
from tests.rlhf.agents.test_episodes import TWO_CALLS

pytestmark = pytest.mark.slow

SCRIPTS = {"with_tools": TWO_CALLS, "in_a_thread": ["four"], "blocking_client": ["four"]}
SCRIPTS |= {name: ["x"] for name in ("raises", "hangs", "crashes", "cut_off", "endless")}


@pytest.fixture(scope="module")
def there(bare_python, tmp_path_factory):
    given = [f"agent.fn={PLUGINS}/foreign.py", f"agent.python={bare_python.path}", "agent.timeout_s=1"]
    given += ["agent.max_turns=2", "user.bonus=5", "rollout.segments=2", "batch.prompts=2"]
    given += ["reward.fn=regex", "reward.kwargs.pattern=x"]
    with played(tmp_path_factory.mktemp("there"), SCRIPTS, *given, in_process=False) as run:
        return run


def test_chat_and_its_endpoint_give_the_tokens_that_were_sampled(there, bare_python):
    episode = there.with_tools
    assert (episode.error, episode.said, episode.reward) == (None, ["3", "7"], 15)
    assert episode.trained == END.join(TWO_CALLS) + END
    assert episode.parts["agent/minor"] == bare_python.minor
    assert (there.in_a_thread.reward, there.in_a_thread.trained) == (4, f"four{END}")
    assert (there.endless.reward, there.endless.trained) == (1, f"x{END}" * 2)


def test_failures_are_blamed_and_outages_waited_out_as_under_our_own(there):
    assert "foreign.py" in there.raises.error and "ZeroDivisionError" in there.raises.error
    assert "agent.timeout_s" in there.hangs.error and "signal 9" in there.crashes.error
    for failed in there.raises, there.hangs, there.crashes:
        assert (failed.trained, failed.reward, failed.outage, failed.requests) == (f"x{END}", 1, False, 1)
    assert (there.cut_off.reward, there.cut_off.requests) == (3, 1)
    assert "400" in there.blocking_client.error  # which could never be paused


def test_it_is_only_for_a_loop_of_ones_own():
    with pytest.raises(rlhf.UserError, match=r"agent\.python"):
        rlhf.load_config(["model.path=m", "data.train=d", "agent.tools=t.py", "agent.python=python3"])
