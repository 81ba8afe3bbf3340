"""Converted networks against torch, which is their literal twin."""

import copy
import json
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from families import tiny_of_family
from samples import ROOT, random_vit, tiny_ensemble
from torch import nn

from qd4v_core.devices import uses_openvino
from qd4v_core.models import features
from qd4v_core.models.accel import converting
from qd4v_core.models.accel.converting import Converter, relative_error
from qd4v_core.models.accel.ensembles import faster_ensemble
from qd4v_core.models.accel.runtime import Converted
from qd4v_core.models.branched import extractor_of
from qd4v_core.models.digests import made_by
from qd4v_core.models.named import from_timm
from qd4v_core.storage.feature_store import usual_folder

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not uses_openvino(CPU, torch.int8), reason="It has no OpenVINO.")

NETWORKS = {
    "ResNet": lambda: tiny_ensemble(1),
    "ConvNeXt": lambda: tiny_ensemble(0, "test_convnext"),
    "DINOv2": lambda: from_timm(random_vit("registers")),
    "DINOv3": lambda: from_timm(random_vit("dinov3")),
    **{x: lambda x=x: tiny_of_family(x)[0] for x in ("EfficientNet", "Swin", "Hiera", "EVA")},
}


@pytest.fixture(autouse=True)
def tiny_networks_convert(monkeypatch, tmp_path):
    monkeypatch.setattr(features, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setenv("QD4V_CACHE", str(tmp_path))
    monkeypatch.setenv("QD4V_RUNTIME", "openvino")


@pytest.fixture
def conversions(monkeypatch):
    """Counts them."""
    made, convert = [], converting.convert
    monkeypatch.setattr(converting, "convert", lambda *x: made.append(1) or convert(*x))
    return made


def programs_of(*modules):
    return [x for module in modules for x in module.modules() if isinstance(x, Converted)]


def in_torch(extractor, images):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QD4V_RUNTIME", "torch")
        plain = copy.deepcopy(extractor)
        found = plain(images)
    assert not programs_of(*plain._folded.values())
    return found


@pytest.mark.lengthy
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("network", NETWORKS)
def test_the_maps_are_torchs_at_sizes_that_were_never_checked(network, dtype, tolerance):
    extractor = extractor_of(NETWORKS[network]())
    for shape in ((1, 3, 33, 47), (3, 3, 130, 64), (1, 3, 40, 950)):
        images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        found, expected = extractor(images, dtype=dtype), in_torch(extractor, images)
        for member, maps in expected.items():
            assert relative_error(tuple(found[member]), tuple(maps)) < tolerance
    heavy = [x for stage in extractor.stages() for x in converting.heavy_parts(stage.module)]
    assert len(programs_of(*extractor._folded.values())) == len(heavy) > 0


def test_a_program_is_kept_and_made_again_if_it_is_damaged_or_stale(conversions, caplog):
    images = torch.rand(1, 3, 64, 80)

    def maps(change=lambda extractor: None):
        conversions.clear()
        extractor = extractor_of(tiny_of_family("EfficientNet")[0])
        change(extractor)
        return extractor(images)[0], len(conversions)

    first, count = maps()
    assert count == 1
    torch.testing.assert_close(maps(), (first, 0), atol=0, rtol=0)
    (kept,) = usual_folder().iterdir()
    kept.write_bytes(kept.read_bytes()[:-9] + b"different")
    torch.testing.assert_close(maps(), (first, 1), atol=0, rtol=0)
    assert "is damaged" in caplog.text
    changed, count = maps(lambda x: x.network.model.conv_stem.weight.mul_(2))
    assert count == 1
    assert not torch.equal(changed[0], first[0])


class BySize(nn.Conv2d):
    """Both of the sizes that are checked take the first branch."""

    def forward(self, x):
        return super().forward(x) * (1 if x.shape[2] < 300 else -1)


class Drifting(nn.Conv2d):
    """The tracer cannot see that its result depends on the call."""

    calls = 0

    def forward(self, x):
        Drifting.calls += 1
        return super().forward(x) + Drifting.calls


class Unknown(nn.Conv2d):
    def forward(self, x):
        return torch.special.bessel_j0(super().forward(x))


@pytest.mark.parametrize("kind", [BySize, Drifting, Unknown])
def test_what_cannot_be_converted_stays_in_torch_and_is_tried_once(kind, conversions):
    layer = kind(3, 4, 1)
    for _ in range(2):
        assert type(Converter(lambda x: x, torch.float32).fastest([layer])) is kind
    assert len(conversions) == 1
    assert programs_of(Converter(lambda x: x, torch.float32).fastest([nn.Conv2d(3, 4, 1)]))


def test_stages_that_train_are_not_converted_and_get_their_gradients(conversions):
    extractor = extractor_of(tiny_ensemble(0))
    extractor.train_only(extractor.deeper_than(0))
    with torch.no_grad():
        extractor(torch.rand(1, 3, 64, 64))
    extractor.train()(torch.rand(1, 3, 64, 64))[0][-1].sum().backward()
    assert len(conversions) == 1  # the stem
    assert all(x.grad is not None for x in extractor.parameters() if x.requires_grad if x.ndim == 4)


def test_threads_copies_and_forks_get_the_same_maps_and_never_each_others_memory():
    extractor = extractor_of(tiny_of_family("EfficientNet")[0])
    batches = [torch.rand(1, 3, side, 64) for side in (32, 64, 64, 96)] * 3
    expected = [copy.deepcopy(extractor(x)) for x in batches]
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(extractor, batches)), expected, atol=0, rtol=0)
    torch.testing.assert_close(pickle.loads(pickle.dumps(extractor))(batches[0]), expected[0])

    def in_child():
        torch.set_num_threads(1)
        sys.exit(not torch.allclose(extractor(batches[0])[0][0], expected[0][0][0], atol=1e-5))

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_an_ensembles_copy_classifies_alike_and_leaves_its_members_trainable():
    ensemble, images = tiny_ensemble(2), torch.randn(2, 3, 48, 48)
    fast = faster_ensemble(ensemble, torch.float32, CPU)
    assert len(programs_of(fast)) == 4 + 3
    torch.testing.assert_close(fast.classify(images), ensemble.classify(images), atol=1e-4, rtol=0)
    assert all(x.requires_grad for x in ensemble.members.parameters())
    assert len(faster_ensemble(ensemble, torch.float32, CPU, members=False).branches) == 1


@pytest.mark.parametrize(
    ("network", "converts"), [("ResNet", False), ("ConvNeXt", False), ("DINOv2", True)]
)
def test_by_default_only_families_that_gain_are_converted(network, converts, monkeypatch):
    monkeypatch.delenv("QD4V_RUNTIME")
    ensemble = NETWORKS[network]()
    assert bool(programs_of(faster_ensemble(ensemble, torch.bfloat16, CPU))) == converts
    extractor = extractor_of(ensemble)
    assert (
        bool(programs_of(*extractor.faster(extractor.stages(), torch.bfloat16).values()))
        == converts
    )


def test_the_runtimes_do_not_share_cached_maps(monkeypatch):
    makers = set()
    for runtime in ("auto", "torch", "openvino"):
        monkeypatch.setenv("QD4V_RUNTIME", runtime)
        makers.add(made_by(CPU, torch.float32))
    assert len(makers) == 3


def run_program(program):
    program = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n{program}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.lengthy
def test_nothing_is_sent_and_no_compiler_is_run():
    seen = run_program("""
import json, torch
from samples import tiny_ensemble
from qd4v_core.models.branched import extractor_of
extractor, events = extractor_of(tiny_ensemble(0, "resnet18")), []
watched = ("socket.", "urllib.", "subprocess.Popen", "os.fork", "os.exec", "os.posix_spawn")
sys.addaudithook(lambda event, _: event.startswith(watched) and events.append(event))
extractor(torch.rand(1, 3, 64, 64))
print(json.dumps([events, "openvino" in sys.modules, "openvino_telemetry" in sys.modules]))
""")
    assert seen == [[], True, False]


@pytest.mark.lengthy
@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
def test_a_forked_server_predicts_and_ends_by_itself():
    status = run_program("""
import os, signal, torch
from samples import tiny_ensemble
from qd4v_core.models.branched import extractor_of
extractor, images = extractor_of(tiny_ensemble(0, "resnet18")), torch.rand(1, 3, 64, 64)
expected = extractor(images)[0][-1]
if not os.fork():
    signal.alarm(20)
    torch.set_num_threads(1)
    sys.exit(not torch.allclose(extractor(images)[0][-1], expected, atol=1e-3))
print(os.wait()[1])
""")
    assert status == 0


@pytest.mark.lengthy
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_memory_does_not_grow_with_the_number_of_sizes():
    early, late = run_program("""
import json, random, torch
from samples import tiny_ensemble
from qd4v_core.models.branched import extractor_of
extractor = extractor_of(tiny_ensemble(0, "resnet18"))
extractor(torch.rand(1, 3, 200, 200))
sizes = random.Random(0).sample([(h, w) for h in range(40, 200) for w in range(40, 200)], 200)
pages = []
for size in sizes:
    extractor(torch.rand(1, 3, *size))
    pages.append(int(open("/proc/self/statm").read().split()[1]))
print(json.dumps([pages[49], pages[-1]]))
""")
    assert (late - early) * 4096 < 50e6
