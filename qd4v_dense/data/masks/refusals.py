"""Says why a segmenter cannot learn from a folder's masks as they lie, and what to pass."""

from qd4v_core.data.finding.looks import Look, kinds_of, look_of
from qd4v_core.data.finding.readings import flag_for, how_to_pair, require_one_reading
from qd4v_core.data.finding.sides import is_preview
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.twins import find_twins
from qd4v_core.data.pairing import Pairing
from qd4v_core.errors import InputError, NoLabelsError

_ADD_IMAGES = (
    "Put the images that they were drawn on in a folder images/ there, or export the labels again "
    "with their images."
)


def unpaired(tree: Tree) -> InputError:
    """For masks of which none has an image."""
    images, masks, derived = tree.sides
    # Other labels may serve another task, unless the folders say that these masks are meant.
    meant = not tree.label_files or any(file.place.role == "images" for file in images)
    error = InputError if meant else NoLabelsError
    if images and meant:
        require_one_reading(tree)
    if images:
        return error(
            f"No mask, such as {masks[0].path}, has the name of an image, such as "
            f"{images[0].path}. {how_to_pair(tree)}"
        )
    message = f"{tree.root} holds masks, such as {masks[0].path}, but no images. {_ADD_IMAGES}"
    if derived:
        flag = flag_for(tree, "--images", derived)
        message += f" If files such as {derived[0].path.name} are the images, add {flag}"
    return error(message)


def require_images(tree: Tree) -> None:
    """Nothing but their pixels may say that a folder's only files are masks. Those in several
    folders, or with labels, are drawings to classify.
    """
    images = tree.sides.images
    if tree.patterns.images or tree.label_files or len({x.place.rest for x in images}) != 1:
        return
    if all(file.place.role != "images" for file in images) and look_of(images) == Look.FLAT:
        raise InputError(
            f"{tree.root} holds masks, such as {images[0].path}, but no images. {_ADD_IMAGES} "
            "If these are the images, add --images '**'"
        )


def require_no_doubtful_masks(tree: Tree) -> None:
    """For a folder with no labels but files whose pixels say masks, and whose names say others."""
    derived = [file for file in tree.sides.derived if not is_preview(tree.root, file.path)]
    flat = [file for kind in kinds_of(derived) if look_of(kind) == Look.FLAT for file in kind]
    if flat and not tree.label_files and not tree.patterns.images:
        top = flat[0].place.rest.partition("/")[0]
        masks = [file for file in derived if file.place.rest.partition("/")[0] == top]
        raise InputError(
            f"Files such as {flat[0].path} look like masks, but are named like depth maps or "
            f"instances.\n  If they are the masks, add {flag_for(tree, '--masks', masks)}\n"
            f"  To leave them out, add {flag_for(tree, '--images', tree.sides.images)}"
        )


def require_masks_to_learn_from(tree: Tree, pairing: Pairing) -> None:
    """A set for anomaly detection has masks only for those of its test images that show a flaw."""
    labelled = [file for file in pairing.images if file.path in pairing.labels]
    if {file.place.split for file in labelled} - {"val", "test"}:
        return
    others = [file for file in pairing.images if file.path not in pairing.labels]
    in_train = {file.place.rest for file in others if file.place.split == "train"}
    homes = pairing.labelled_homes()
    flawless = [x for x in others if x.place.home in homes and x.place.rest in in_train]
    if not flawless or {x.place.rest for x in flawless} & {x.place.rest for x in labelled}:
        return
    flags = (
        flag_for(tree, "--images", labelled),
        flag_for(tree, "--masks", pairing.labels.values()),
    )
    raise InputError(
        f"{tree.root} is laid out for anomaly detection, as MVTec AD is: no training image has a "
        f"mask, nor have those in {flawless[0].path.parent}. A segmenter has to see defects to "
        f"learn them. To learn from the {len(labelled):,} images that have masks, and score on a "
        f"part of those, add these flags:\n    {' '.join(flags)}"
    )


def require_no_further_views(tree: Tree, pairing: Pairing) -> None:
    """Such as another channel, or the ``a_flows.tif`` that Cellpose leaves beside ``a.tif``."""
    homes = pairing.labelled_homes()
    lacking = [x for x in pairing.images if x.place.home in homes and x.path not in pairing.labels]
    labelled = [file for file in pairing.images if file.path in pairing.labels]
    if len(lacking) > 1 and sum(x.sure for x in find_twins(labelled, lacking)) == len(lacking):
        raise InputError(
            f"{len(lacking):,} files have no mask and are named after an image that has one, such "
            f"as {lacking[0].path}. Give each a mask, or leave them out by adding this flag:\n"
            f"    {flag_for(tree, '--images', labelled)}"
        )
