"""Early stopping, from a script with its own reward and data.

python examples/early_stopping.py [KEY=VALUE ...]
"""

import sys

import rlhf


class EarlyStopping:
    def __init__(self, patience):
        self.patience, self.scores = patience, []

    def on_step_end(self, step):
        if "val/reward" in step.metrics:
            self.scores.append(step.metrics["val/reward"])
            if max(self.scores) in self.scores[: -self.patience]:
                step.stop()

    def state_dict(self):
        return self.scores

    def load_state_dict(self, state):
        self.scores = state


def brevity(completions, **_):
    return [-len(text) / 100 for text in completions]


rows = [{"prompt": f"The best thing about the number {number} is"} for number in range(64)]
settings = ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "algorithm=grpo", "actor.lr=1e-5"]
settings += ["batch.prompts=2", "rollout.max_response_tokens=16", "run.steps=20", "run.eval_every=1"]
config = rlhf.load_config([*settings, *sys.argv[1:]])
rlhf.train(config, reward=brevity, data=rows[8:], val=rows[:8], callbacks=[EarlyStopping(patience=2)])
