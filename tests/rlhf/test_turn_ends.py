"""Where sampling stops, for a base model whose chat template ends a turn with another token than EOS."""

import json
import shutil

import pytest

import rlhf
from rlhf.job import Job
from tests.tiny import EOS, TEMPLATE, write_jsonl


@pytest.mark.parametrize("is_conversation", [False, True])
def test_a_reply_ends_with_its_turn_in_the_run_and_in_its_export(is_conversation, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("</s>", "<system>"))  # whose id is 3
    given = {"model.path": model, "data.train": write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "w7"}])}
    given |= {"data.as_chat": is_conversation, "rollout.max_response_tokens": 4, "reward.fn": "gsm8k"}
    job = Job.of(rlhf.load_config(given))
    assert job.sampling.stop_ids == ((EOS, 3) if is_conversation else (EOS,))
    generation = json.loads(job.policy.description("float32")["generation_config.json"])
    assert generation["eos_token_id"] == ([EOS, 3] if is_conversation else EOS)
