"""Which ranks share a host, against layouts worked by hand."""

import os

import pytest

from workers.cluster import environment
from workers.cluster.placement import Block, Seat, blocks_for, bundle_sizes, in_order
from workers.settings import ParallelSettings


@pytest.mark.parametrize(
    ("layout", "workers", "engines", "hosts", "expected"),
    [
        ({"tp": 2}, 16, (0, 4), [8, 8], [4]),  # a shared device is in both kinds of group
        ({"tp": 2, "cp": 2}, 16, (0, 1), [8, 8], [4]),
        ({"tp": 2, "ep": 8}, 16, (0, 1), [8, 8], [8]),
        ({"tp": 2, "cp": 2, "ep": 16}, 16, (0, 1), [8, 8], [4]),  # only the experts' group spans the hosts
        ({"tp": 4, "cp": 4}, 16, (0, 1), [8, 8], [4]),
        ({"tp": 16}, 16, (0, 1), [8, 8], [8]),
        ({"tp": 2}, 2, (0, 1), [1, 1, 1], [1]),
        ({"tp": 4}, 8, (0, 1), [6, 2], [2]),
        ({"tp": 4}, 8, (4, 2), [4, 4], [4, 2]),
        ({"tp": 2}, 4, (2, 2), [3, 1], [2, 1]),  # the engines get what the trainers leave
        ({"tp": 4}, 16, (0, 1), [0], [4]),  # an autoscaler has yet to add the hosts
        ({"tp": 4}, 16, (0, 1), [0, 8], [4]),
        ({"tp": 16}, 16, (0, 1), [0, 8], [8]),
    ],
)
def test_groups_share_a_host_as_far_as_they_fit(layout, workers, engines, hosts, expected):
    assert bundle_sizes(blocks_for([ParallelSettings(**layout)], workers, *engines), hosts, hosts) == expected


def test_every_roles_groups_share_a_host():
    layouts = [ParallelSettings(pp=2), ParallelSettings(tp=4), ParallelSettings(tp=2, ep=8)]
    assert blocks_for(layouts, 16, 0, 2) == [Block(16, tp=4, wider=(8,))]


def test_a_busy_cluster_is_waited_for_before_tensor_parallelism_is_split():
    blocks = blocks_for([ParallelSettings(tp=4, cp=2)], 8, 0, 1)
    assert bundle_sizes(blocks, free=[4, 4], total=[8, 8]) == [4]
    assert bundle_sizes(blocks, free=[2, 2, 2, 2], total=[8, 8, 8, 8]) == [4]


def test_ranks_are_sorted_by_host_and_gpu_within_their_kind():
    places = [("b", 1), ("a", 10), ("b", 0), ("a", 2), ("a", 1), ("a", 0)]
    seats = [Seat(node, (gpu,), node, "") for node, gpu in places]
    assert in_order(seats, [Block(4), Block(2)]) == [3, 1, 2, 0, 5, 4]


def test_gloo_gets_the_interface_of_the_nodes_address_unless_one_is_named(monkeypatch):
    for given, expected in ({}, "lo"), ({"GLOO_SOCKET_IFNAME": "mine"}, "mine"):
        monkeypatch.setattr(os, "environ", given)
        environment.use_interface_of("127.0.0.1")
        assert os.environ == {"GLOO_SOCKET_IFNAME": expected}
