"""What has become of the keys in stored settings and checkpoints. A key that is only added needs no entry."""

from collections.abc import Mapping
from typing import Any

# A key's name in a stored run -> its name now
RENAMED: dict[str, str] = {"agent.max_reply_tokens": "agent.max_tool_output_tokens"}
# A key whose default has changed -> the value under which a checkpoint that lacks the key was written
EARLIER_DEFAULTS: dict[str, Any] = {"reward.on_failure": None, "actor.balance_experts": 0.0}


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, by dotted key, under today's names."""
    return {RENAMED.get(key, key): value for key, value in stored.items()}
