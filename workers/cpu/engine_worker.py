"""vLLM's CPU worker, with the sleep that it lacks."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class SleepingWorker(CPUWorker):
    def sleep(self, level: int = 1) -> None:
        """Level 2 loses the weights as it does on a GPU, so a missing reload shows on a CPU too."""
        if level == 2:
            for parameter in self.model_runner.model.parameters():
                parameter.data.fill_(torch.nan)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """The memory was never given up."""
