"""Branch a pre-trained backbone into an ensemble whose members differ in their invariances."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qd4v_core.settings import checked
from qd4v_tools.console import Parser, PathLike, as_text, find_config, named_bands, shipped_configs


def pretrain(
    config: PathLike | None = None,
    *,
    work_dir: PathLike,
    data: PathLike | None = None,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    backbone: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    device: str = "auto",
    amp: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    bands: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Write ``work_dir/ensemble.safetensors``, and give the contents of ``metrics.json``."""
    from qd4v_core.data.decoding.run_range import settings_of
    from qd4v_core.runs import is_run_of
    from qd4v_core.setting_files import read_settings
    from qd4v_core.storage.upgrades import fixed_when_resumed
    from qd4v_pretrain.train.pretraining import pretrain_ensemble
    from qd4v_pretrain.train.recipe import Recipe
    from qd4v_tools.divisions import find_divisions

    run = Path(work_dir)
    path = None if config is None else find_config(config, "pretrain")
    # A run keeps its settings when the defaults change.
    stored = run / "config.yaml"
    under = [stored] if resume and stored.is_file() and is_run_of(run, "pretrain") else []
    recipe = read_settings(Recipe, path, cfg_options or {}, shipped_configs() / "pretrain", under)
    recipe = replace(
        recipe,
        data=recipe.data if data is None else str(data),
        images=as_text(images) or recipe.images,
        masks=as_text(masks) or recipe.masks,
        backbone=recipe.backbone if backbone is None else str(backbone),
        seed=recipe.seed if seed is None else checked("--seed", seed, int, ge=0),
        bands=named_bands(bands) or recipe.bands,
        precision="mixed" if amp else recipe.precision,
    )
    if under:
        recipe = replace(recipe, **fixed_when_resumed(settings_of(run) or {}))
    divisions = partial(find_divisions, seed=recipe.seed, by=recipe.split_by)
    return pretrain_ensemble(
        recipe, run, device=device, overwrite=overwrite, resume=resume, find_divisions=divisions
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("pretrain", __doc__).training("any folder of images")
    parser.common("--images", "--masks")
    parser.add_argument("--amp", action="store_true", help="half precision, if the device has it")
    return parser.run(pretrain, argv)


if __name__ == "__main__":
    raise SystemExit(main())
