"""Models that read images, in the trainer, against transformers."""

from functools import cache

import pytest

from models.files.tower import is_tower
from tests import oracle, updates, vision_oracle
from tests.ranks import on_ranks
from tests.tiny_vision import VISION, write_vision_model
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

# The ranks, the layout, and the families that `make test` runs under it.
LAYOUTS = {
    "one": (1, {}, ["qwen2_5_vl", "qwen3_5", "gemma3"]),
    "dp2": (2, {"recompute": True}, ["idefics3"]),
    "tp2-cp2": (4, {"tp": 2, "cp": 2}, ["qwen3_vl"]),
    "pp2-dp2": (4, {"pp": 2, "recompute": True}, []),
    "tp3-without-sp": (3, {"tp": 3, "sequence": False}, []),
    "tp2-pp2": (4, {"tp": 2, "pp": 2, "offload": "all"}, []),
    "cp2-dp2": (4, {"cp": 2}, []),
    "ep2": (2, {"ep": 2}, []),
    "interleaved": (2, {"pp": 2, "vpp": 2}, []),
}
# These need experts, or four layers without DeepStack, or are a part of another layout.
ONLY = {"dp2": ["idefics3"], "ep2": ["qwen3_vl_moe", "qwen3_5_moe"], "interleaved": ["qwen2_5_vl"]}
PAIRS = [(layout, family) for layout in LAYOUTS for family in ONLY.get(layout, VISION)]


def is_usual(layout, family):
    return family in LAYOUTS[layout][2]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    # Gemma's images have 4 tokens, so some of them are beyond this window.
    changes = {"qwen2_5_vl": {"num_hidden_layers": 4}, "gemma3": {"sliding_window": 3}}
    return cache(lambda x: write_vision_model(tmp_path_factory.mktemp(x), x, **changes.get(x, {})))


@pytest.fixture(scope="module")
def expected(folder_of):
    @cache
    def of(family):
        return vision_oracle.expected(
            oracle.load(folder_of(family)), vision_oracle.role_of(folder_of(family))
        )

    return of


def update_families(folders, layout):
    from workers.training.rank import TrainerRank

    records = {}
    for family, folder in folders.items():
        roles = {
            name: vision_oracle.role_of(folder, "language", updates.ADAM, trained=name == "actor")
            for name in ("actor", "frozen")
        }
        worker = TrainerRank(WorkerSpec(roles, ParallelSettings(**layout), micro_tokens=64))
        records[family] = {name: vision_oracle.update(worker, name) for name in roles}
    return records


@pytest.fixture(scope="module")
def launched(request, folder_of):
    """One launch of a layout takes all the families whose tests were chosen."""
    chosen = [x.callspec.params for x in request.session.items if x.module is request.module]

    @cache
    def launch(name):
        size, layout, _ = LAYOUTS[name]
        folders = {x["family"]: folder_of(x["family"]) for x in chosen if x["layout"] == name}
        return on_ranks(size, layout, update_families, folders, layout)

    return launch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "family"), [pytest.param(*x, marks=() if is_usual(*x) else pytest.mark.sweep) for x in PAIRS]
)
def test_a_family_equals_transformers_with_its_tower_trained_and_frozen(layout, family, launched, expected):
    ranks, (outputs, gradients) = launched(layout), expected(family)
    assert max(x.abs().max() for name, x in gradients.items() if is_tower(name)) > 0.05
    language = {name: x for name, x in gradients.items() if not is_tower(name)}
    for role, trained in ("actor", gradients), ("frozen", language):
        records = [rank[family][role] for rank in ranks]
        vision_oracle.check_outputs(outputs, records)
        updates.check_gradients(trained, records)
