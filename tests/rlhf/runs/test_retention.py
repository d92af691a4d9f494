"""What a resume keeps of `run.keep`."""

import pytest

from rlhf import UserError, load_config
from rlhf.runs.folder import RunFolder


def test_a_keep_from_the_environment_must_be_given_again(tmp_path):
    (tmp_path / "config.yaml").write_text("run: {keep: '${oc.env:KEEP}'}")
    (tmp_path / "run.lock").touch()
    config = load_config(["model.path=m", "data.train=d", f"run.dir={tmp_path}"])
    with pytest.raises(UserError, match=r"run\.keep"):
        RunFolder(config.run).write_config(config)
