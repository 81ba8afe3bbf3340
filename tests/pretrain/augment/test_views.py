import pytest
import torch
from samples import tiny_ensemble, write_image

from qd4v_core.errors import InputError
from qd4v_pretrain.augment.transforms import PUBLISHED, read_transforms
from qd4v_pretrain.augment.views import CropReader
from qd4v_pretrain.data.folders import ImageFiles

CPU = torch.device("cpu")


def views_of(images, names, keys, **options):
    transforms = read_transforms(names)
    reader = CropReader(images, tiny_ensemble().spec.preprocessing, 32, transforms, min_crop=0.5)
    (crops,) = reader.read([keys], CPU, **options)
    return crops.views(transforms, range(len(names)))


def test_views_depend_on_their_seed_alone(images):
    views = views_of(images, PUBLISHED, [(0, 1), (0, 2), (0, 1)])
    assert views.shape == (6, 3, 3, 32, 32)
    assert torch.equal(views[:, 0], views[:, 2])
    assert not any(map(torch.equal, views[:, 0], views[:, 1]))
    alone = views_of(images, ["jitter"], [(0, 2)], workers=1)
    torch.testing.assert_close(alone[1, 0], views[3, 1])


def test_an_image_that_breaks_during_a_run_is_named_without_a_workers_traceback(tmp_path):
    write_image(tmp_path / "a.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"^\S+a\.png: is empty"):
        views_of(ImageFiles([tmp_path / "a.png"]), ["flip"], [(0, 0)], workers=1)
