"""Making NCCL's communicators while the GPU is empty.

torch makes a group's communicator at its first use, and NCCL its buffers for sending from rank to rank at the
first send. Both take memory from the driver, which by then torch's cache or the engine may hold.
"""

import torch
from megatron.core import parallel_state as groups


def connect_groups(with_experts: bool) -> None:
    """Use each group that training, syncs and checkpoints will use, in one order on all ranks."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    reducing = [
        torch.distributed.group.WORLD,
        groups.get_tensor_model_parallel_group(),
        groups.get_model_parallel_group(),
        groups.get_data_parallel_group(with_context_parallel=True),
        groups.get_embedding_group(check_initialized=False),  # only the first and the last stage have it
    ]
    sending = [groups.get_pipeline_model_parallel_group(), groups.get_context_parallel_group()]
    if with_experts:
        reducing += [groups.get_data_parallel_group(), groups.get_expert_data_parallel_group()]
        sending += [
            groups.get_expert_model_parallel_group(),
            groups.get_expert_tensor_model_pipeline_parallel_group(),
        ]
    for group in filter(None, [*reducing, *sending]):
        if group.size() > 1:
            torch.distributed.all_reduce(ones := torch.ones(group.size(), device=device), group=group)
            if group in sending:
                torch.distributed.all_to_all_single(torch.empty_like(ones), ones, group=group)
