"""What travels under expert and tensor parallelism, and when."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import MOE
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

pytestmark = pytest.mark.slow

EXPERTS, WIDTH = 7, 5
HOLDERS = torch.tensor([0, 0, 0, 0, 1, 1, 1])
DEVICE = torch.device("cpu")  # which stands for the GPU in tests/collectives.py
LAYOUT = {"tp": 2, "ep": 2}


def routed(rank):
    """Tokens, their experts, their weights, and the outputs' gradient. Rank 1 chooses none of its own."""
    torch.manual_seed(rank)
    count = (11, 4)[rank]
    chosen = torch.rand(count, (EXPERTS, 4)[rank]).argsort()[:, :3]
    drawn = torch.randn(count, WIDTH), chosen, torch.rand(count, 3), torch.randn(count, WIDTH)
    return [each.to(DEVICE) for each in drawn]


def matrices():
    return torch.randn(EXPERTS, WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)).requires_grad_()


def through_linear_experts():
    """The outputs, three gradients, and how many tokens this rank sent to each."""
    from models.parallel.dispatch import dispatch, own_experts
    from models.parallel.grouped import grouped_linear

    (tokens, chosen, weights, gradient), every, own = (
        routed(dist.get_rank()),
        matrices(),
        own_experts(EXPERTS),
    )

    def compute(rows, weights, ends):
        return grouped_linear(rows * weights[:, None], every[own.start : own.stop], ends)

    with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges:
        finish = dispatch(tokens.requires_grad_(), chosen, weights.requires_grad_(), EXPERTS, compute)
    outputs = finish()
    gradients = torch.autograd.grad(outputs, [tokens, weights, every], gradient)
    return outputs.detach(), *gradients, exchanges.call_args.args[3]


def events_of_an_update(role, recompute):
    """Of one micro-batch: the all-reduces, each layer's passes, and what happens around a shared expert."""
    from models.parallel.exchange import _Transfer
    from workers.training.rank import TrainerRank

    worker, events = (
        TrainerRank(WorkerSpec({"actor": role}, ParallelSettings(**LAYOUT, recompute=recompute))),
        [],
    )

    def noting(name, function):
        return lambda *args, **options: (events.append(name), function(*args, **options))[1]

    for place, layer in enumerate(worker.models["actor"].stages[0].layers):
        layer.register_forward_pre_hook(lambda *_, place=place: events.append(f"layer {place}"))
        layer.mlp.shared.register_forward_hook(lambda *_: events.append("shared"))
        layer.mlp.shared.register_full_backward_hook(lambda *_: events.append("shared"))
    with (
        patch.object(dist, "all_reduce", noting("all-reduce", dist.all_reduce)),
        patch.multiple(
            _Transfer, start=noting("start", _Transfer.start), wait=noting("wait", _Transfer.wait)
        ),
    ):
        updates.train(worker, "actor", updates.BATCH, oracle.weighted_sum, updates.LR, updates.TEMPERATURE)
    return events


def update_as_on_an_a100(role):
    """The experts' gradients go straight into Megatron's buffer. Loops stand in for the Triton kernels."""
    from models.parallel import grouped, grouped_kernels
    from workers.training.rank import TrainerRank

    def by_expert(rows, ends):
        return rows.tensor_split(ends[:-1].tolist())

    def multiply(rows, matrices, ends):
        return torch.cat(list(map(torch.mm, by_expert(rows, ends), matrices)))

    def add_outer_products(sums, left, right, ends):
        sums += torch.stack(list(map(torch.mm, map(torch.t, by_expert(left, ends)), by_expert(right, ends))))

    worker = TrainerRank(
        WorkerSpec({"actor": role}, ParallelSettings(**LAYOUT, recompute=1), micro_tokens=24)
    )
    with (
        patch.object(grouped, "_needs_triton", lambda _: True),
        patch.multiple(grouped_kernels, multiply=multiply, add_outer_products=add_outer_products),
    ):
        return updates.update(worker, "actor")


def play_all(shallow, deep):
    return {
        "a100": update_as_on_an_a100(deep),
        "linear": through_linear_experts(),
        "one layer": events_of_an_update(shallow, False),
        "three layers": events_of_an_update(deep, 2),
    }


@pytest.fixture(scope="module")
def roles(tiny):
    folders = [tiny(**MOE["qwen2_moe"] | {"num_hidden_layers": x, "mlp_only_layers": []}) for x in (1, 3)]
    return [oracle.role_of(folder, optimizer=updates.ADAM) for folder in folders]


@pytest.fixture(scope="module")
def ranks(roles):
    return on_ranks(2, LAYOUT, play_all, *roles, check_devices=True)


def test_gradients_that_the_experts_kernel_accumulates_equal_transformers(roles, ranks):
    updates.check_update(oracle.load(roles[1].folder), [record["a100"] for record in ranks])


def test_dispatch_equals_a_sum_over_each_tokens_experts(ranks):
    every = matrices()
    for rank, record in enumerate(ranks):
        tokens, chosen, weights, gradient = routed(rank)
        outputs = torch.einsum(
            "tcoi,ti,tc->to", every[chosen], tokens.requires_grad_(), weights.requires_grad_()
        )
        outputs.backward(gradient)
        torch.testing.assert_close(record["linear"][:3], (outputs, tokens.grad, weights.grad))
    torch.testing.assert_close(sum(record["linear"][3] for record in ranks), every.grad)


def test_a_token_is_sent_once_to_each_rank_that_it_needs(ranks):
    for rank, record in enumerate(ranks):
        needed = [{0, 1}] + [
            set(each) for each in HOLDERS[routed(rank)[1][1:]].tolist()
        ]  # the first goes to all
        assert record["linear"][4] == [sum(holder in each for each in needed) for holder in (0, 1)]


def test_the_shared_expert_runs_while_tokens_and_their_gradients_travel(ranks):
    events = [each for each in ranks[0]["one layer"] if each in ("start", "shared", "wait")]
    assert events == ["start", "shared", "wait"] * 2


def test_more_layers_need_no_more_all_reduces(ranks):
    assert ranks[0]["three layers"].count("all-reduce") == ranks[0]["one layer"].count("all-reduce") > 0


def test_only_as_many_layers_as_asked_for_are_recomputed(ranks):
    assert [ranks[0]["three layers"].count(f"layer {place}") for place in range(3)] == [2, 2, 1]
