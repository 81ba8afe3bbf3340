"""What ``train-seg`` and the other commands ask of mmsegmentation, where a config needs it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mmengine
import torch
from mmengine.dataset import Compose
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from mmseg import registry
from mmseg.utils import dataset_aliases, get_classes, get_palette
from PIL import Image

from qd4v_core.errors import InputError, did_you_mean, require
from qd4v_core.parallel.processes import Processes
from qd4v_core.shrinking import is_out_of_memory
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.passes import LabelledViews
from qd4v_dense.pixels.solving import capacities_of
from qd4v_dense.pixels.task.config_files import Config, copied
from qd4v_dense.pixels.task.plugin import LOADERS, uses_solver
from qd4v_dense.pixels.views import View
from qd4v_dense.seg import runner
from qd4v_dense.seg.data import registered
from qd4v_dense.seg.data.dataset import loader_of
from qd4v_dense.seg.data.samples import as_view, require_one_pass, views_in
from qd4v_dense.seg.data.transforms import as_loaded
from qd4v_dense.seg.hooks import QDFusionHook, QDSolverHook
from qd4v_dense.seg.segmentor import QDSegmentor, build_segmentor

_LOADING = ("TRANSFORMS", "DATASETS", "DATA_SAMPLERS", "METRICS", "FUNCTIONS")
_REGISTRIES = (
    *("MODELS", "TRANSFORMS", "DATASETS", "DATA_SAMPLERS", "METRICS", "TASK_UTILS", "HOOKS"),
    *("LOOPS", "OPTIMIZERS", "OPTIM_WRAPPERS", "PARAM_SCHEDULERS", "VISUALIZERS", "VISBACKENDS"),
)


class Bridge:
    """It holds nothing. `pixels.task.plugin` makes one, and only then is the framework imported."""

    build_model = staticmethod(build_segmentor)
    labels_of = staticmethod(registered.labels_of)
    read_registered = staticmethod(registered.read_registered)
    train = staticmethod(runner.train)
    score = staticmethod(runner.score)

    def read_config(self, path: Path) -> Config:
        return mmengine.Config.fromfile(str(path)).to_dict()

    def is_registered(self, kind: str, in_model: bool) -> bool:
        names = ("MODELS",) if in_model else _LOADING
        owners = (getattr(x, name, None) for x in (registry, mmengine.registry) for name in names)
        return any(owner is not None and kind in owner.module_dict for owner in owners)

    def arguments_of(self, kind: Any) -> list[str]:
        """What a section of this type may set. Several registries may have a type of one name."""
        built = [kind]
        if isinstance(kind, str):
            built = [getattr(registry, name).get(kind) for name in _REGISTRIES]
        return [name for each in built if callable(each) for name in _arguments(each)]

    def named_classes(self, name: str) -> dict[str, Any]:
        known = any(name in aliases for aliases in dataset_aliases.values())
        expected = f"a list, a file, or one of {list(dataset_aliases)}"
        require(known, "dataset.classes", name, expected)
        return {"classes": [x.strip() for x in get_classes(name)], "palette": get_palette(name)}

    def labelled_views(self, loader: Config, pairs: Sequence[Pair]) -> LabelledViews:
        return views_in(loader_of(loader, pairs))

    def viewer(self, steps: Sequence[Config]) -> Callable[[Image.Image], View]:
        with DefaultScope.overwrite_default_scope("mmseg"):
            pipeline = Compose(copied(steps))

        def view(image: Image.Image) -> View:
            packed = pipeline(as_loaded(image))
            return as_view(packed["inputs"], packed["data_samples"])

        return view

    def build_and_try(
        self, cfg: Config, path: Path, pairs: Sequence[Pair], processes: Processes
    ) -> QDSegmentor:
        """Builds all that training on these `pairs` will, and gives the model."""
        cfg = copied(cfg)  # some of mmsegmentation's classes write into their settings
        with _building(path, "model"), torch.no_grad():
            model = build_segmentor(cfg).eval()
            model.fused(torch.zeros(1, 3, 64, 64))
        for key in LOADERS:
            with _building(path, key):
                _require_known_steps(path, cfg[key]["dataset"].get("pipeline") or ())
                loader = loader_of(cfg[key], pairs)
                if uses_solver(cfg) or key != "train_dataloader":
                    require_one_pass(loader)
        with _building(path, "tta_pipeline"):
            Compose(cfg.get("tta_pipeline"))
        with _building(path, "optim_wrapper"):
            build_optim_wrapper(model, mmengine.ConfigDict(cfg["optim_wrapper"]))
        with _building(path, "custom_hooks"):
            ours = [x for x in cfg.get("custom_hooks") or [] if str(x["type"]).startswith("QD")]
            sections = ({key: x for key, x in own.items() if key != "priority"} for own in ours)
            hooks = list(map(registry.HOOKS.build, sections))
        for hook in hooks:
            if isinstance(hook, QDSolverHook) and not cfg.get("load_from"):
                capacities_of(model, hook.settings)
        if uses_solver(cfg):
            return model
        if not any(isinstance(hook, QDFusionHook) for hook in hooks):
            raise InputError(f"{path}: SGD fits no fusion. Add QDFusionHook to custom_hooks.")
        if cfg.get("share_batch"):
            size, count = cfg["train_dataloader"]["batch_size"], processes.count
            expected = f"a multiple of the {count} processes that share it"
            require(size % count == 0, "train_dataloader.batch_size", size, expected)
        return model


def _require_known_steps(path: Path, steps: Sequence[Mapping[str, Any]]) -> None:
    for step in steps:
        if isinstance(kind := step["type"], str) and registry.TRANSFORMS.get(kind) is None:
            hint = did_you_mean(kind, registry.TRANSFORMS.module_dict)
            raise InputError(f"{path}: no transform '{kind}' is registered.{hint}")


def _arguments(built: Any) -> list[str]:
    """``**kwargs`` are taken to go to the base classes."""
    names = []
    owners = [x for x in getattr(built, "__mro__", ())[:-1] if "__init__" in vars(x)]
    for function in [owner.__init__ for owner in owners] or [built]:
        parameters = inspect.signature(function).parameters.values()
        names += [x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
        if all(x.kind != x.VAR_KEYWORD for x in parameters):
            break
    return [name for name in names if name != "self"]


@contextmanager
def _building(config: Path, section: str) -> Iterator[None]:
    try:
        with DefaultScope.overwrite_default_scope("mmseg"):
            yield
    except Exception as error:  # the registries raise many types, and some versions rewrap ours
        if is_out_of_memory(error):
            raise
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, InputError):
            cause = cause.__cause__
        raise cause or InputError(
            f"{config}: {section} cannot be built: {error}. Correct it."
        ) from None
