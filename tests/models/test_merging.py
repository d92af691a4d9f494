import pytest
import torch

from models.files.adapters import merge


@pytest.mark.parametrize("size", [0, 1e-5, 1e-3])
def test_a_small_update_survives_a_merge_in_bfloat16(size):
    torch.manual_seed(0)
    weight, a, b = (torch.randn(shape).bfloat16() for shape in ((1024, 1024), (8, 1024), (1024, 8)))
    weight, a, b = weight * 0.02, a * 0.02, b * size
    update, change = b.float() @ a.float(), merge(weight, a, b, 1.0, False).float() - weight.float()
    if size:
        assert (change * update).sum() / update.square().sum() == pytest.approx(1, abs=0.05)
    else:
        assert not change.any()
