"""A curriculum: a prompt that all its samples have solved is not drawn again.

rlhf train ... run.callbacks=examples/curriculum.py:DropSolved user.solved_at=1.0
"""


class DropSolved:
    def __init__(self, user):
        self.mark = user.get("solved_at", 1.0)
        self.solved = set()

    def keep_prompt(self, prompt):
        return prompt.text not in self.solved

    def on_batch(self, step, prompts, batch):
        for index, prompt in enumerate(prompts):
            if (batch["raw_reward"][batch.group == index] >= self.mark).all():
                self.solved.add(prompt.text)
        step.metrics["curriculum/solved"] = len(self.solved)

    def state_dict(self):
        return sorted(self.solved)

    def load_state_dict(self, state):
        self.solved = set(state)
