import pytest
import torch
from torch.nn import functional as F

from qd4v_core.pipeline.coverage import Look, choose, disagreement
from qd4v_dense.boxes.faults import doubt_by_region
from qd4v_dense.data.boxes.detections import Detections


def frames(scene, count=1, doubt=0.2):
    regions = torch.randn(6, 32, generator=torch.Generator().manual_seed(scene))
    noise = torch.randn(count, 6, 32, generator=torch.Generator().manual_seed(99 + scene)) / 20
    return [Look(regions + own, torch.full((6,), doubt)) for own in noise]


def test_one_frame_of_each_new_scene_comes_before_a_second():
    scenes = [0] * 10 + [1, 2, 3, 4, 4]
    pool = [*frames(0, 10, doubt=0.9), *frames(1), *frames(2), *frames(3), *frames(4, 2)]
    choices = choose(pool, frames(4), 4)
    assert sorted(scenes[x.image] for x in choices) == [0, 1, 2, 3]
    assert (scenes[choices[0].image], choices[0].stands_for >= 9) == (0, True)


def test_of_two_new_scenes_the_doubted_one_comes_first():
    for doubts in ((0.1, 0.8), (0.8, 0.1)):
        pool = [*frames(1, doubt=doubts[0]), *frames(2, doubt=doubts[1])]
        assert choose(pool, frames(0), 1)[0].image == doubts.index(0.8)


def test_each_choice_is_the_one_that_covers_most():
    pool, labelled = [x for i in range(7) for x in frames(i, doubt=i / 9)], frames(9)
    centre = torch.stack([x.regions.mean(dim=0) for x in pool + labelled]).mean(dim=0)
    mean = torch.cat([x.doubt for x in pool]).mean()

    def covered(chosen):
        known = F.normalize(torch.cat([x.regions for x in labelled + chosen]) - centre)
        each = ((F.normalize(x.regions - centre) @ known.T).amax(dim=1).clamp(min=0) for x in pool)
        return sum(own @ (x.doubt + mean) for own, x in zip(each, pool, strict=True))

    order = []
    for _ in range(7):
        free = (index for index in range(7) if index not in order)
        order.append(max(free, key=lambda x: covered([pool[i] for i in [*order, x]])))
    choices = choose(pool, labelled, 99)
    assert [x.image for x in choices] == order
    assert sum(x.gain for x in choices) == pytest.approx(1, abs=0.01)


def test_members_that_differ_or_are_unsure_are_doubted():
    def of(*members):
        return float(disagreement(torch.tensor(members)))

    assert of([1.0, 0], [1.0, 0]) == 0 < of([0.5, 0.5], [0.5, 0.5]) < of([1.0, 0], [0, 1.0])
    box = Detections(torch.tensor([[60.0, 5, 80, 25]]), torch.ones(1), torch.zeros(1).long())
    assert doubt_by_region([box, box], (100, 100), 2).tolist() == [0, 0, 0, 0]
    assert doubt_by_region([box, box.select(slice(0))], (100, 100), 2).tolist() == [0, 0.25, 0, 0]
