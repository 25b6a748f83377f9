"""The rules, in order, that take a folder or an archive to its table of samples."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.errors import UsageError
from common.text import encoding_of, opener
from moco.config.options import LayoutOptions
from moco.samples.files import Files, decoded
from moco.samples.layouts import imagenet
from moco.samples.layouts.channels import join_channel_files
from moco.samples.layouts.classes import classes_from_folders, groups_if_no_split_shares_them
from moco.samples.layouts.contents import Listing
from moco.samples.layouts.draft import NONE, Draft, few
from moco.samples.layouts.globs import Globs
from moco.samples.layouts.groups import find_groups
from moco.samples.layouts.ids import weigh_ids
from moco.samples.layouts.labelling import TABLE_SUFFIXES, label_from_tables
from moco.samples.layouts.masks import leave_out_masks
from moco.samples.layouts.owners import find_owners
from moco.samples.layouts.splits import check_training, split_by_folders
from moco.samples.layouts.tables import encoding_notes
from moco.samples.listing import ARRAY, suffix_of
from moco.samples.table import Samples

CLASS_NAMES = "classes.txt"  # beside shards: line n names the class that a .cls member calls n
NAME_LISTS = (CLASS_NAMES, "classnames.txt", "class_names.txt")
PACK_RECORD = "packed.json"  # beside the shards of `moco pack`: the classes or tags, and the bands that were kept
_UNREAD_IMAGES = frozenset("rar 7z h5 hdf5 nii gz tfrecord tfrecords lmdb mdb svs ndpi czi nd2 lif mp4 avi mov".split())


def index(root: Path, packs: Sequence[str], options: LayoutOptions) -> Samples:
    """Of these archives in the root; with none, of all that is below it."""
    globs = Globs(options)
    listing = Listing(root, globs)
    if packs:
        listing.open_packs(packs)
    else:
        listing.walk()
    draft, documents = listing.result()
    _choose_pictures_or_arrays(draft, globs)
    if not len(draft):
        raise UsageError(_why_none(root / packs[0] if packs else root, documents, globs))
    if not listing.is_packed:
        leave_out_masks(draft, globs)
        join_channel_files(draft, options.channel_files)

    folders = draft.folders.map(lambda folder: tuple(map(str, folder)) or None)
    if options.split_column != NONE:
        folders = split_by_folders(draft, globs)
    if draft.labels.values or options.label_column:
        draft.folder_warnings = []
    if draft.labels.values or listing.is_packed:
        documents = _name_numbered_classes(draft, documents, is_packed=listing.is_packed)
    elif not options.label_column:
        classes_from_folders(draft, folders)
    if draft.masks is not None:  # a probe of masks reads those
        documents = documents.take(
            np.flatnonzero([n.rpartition("/")[2] not in NAME_LISTS for n in decoded(documents.names)])
        )
    label_from_tables(draft, documents, options, columns_seen=listing.tables)
    if not options.labels and not options.label_column:
        imagenet.label_validation(draft, root)
    draft.apply_levels(options)
    draft.join_spellings()
    find_groups(draft, options)
    if draft.class_folders and not options.label_column:
        groups_if_no_split_shares_them(draft)
    find_owners(draft, documents, options)
    weigh_ids(draft, options)
    check_training(draft, listing.tops, globs)
    _note_unread(draft, documents)
    return draft.finish()


def _choose_pictures_or_arrays(draft: Draft, globs: Globs) -> None:
    """Beside pictures, .npy files are masks, depth or features, unless they far outnumber them."""
    is_array = np.fromiter((name.endswith(f".{ARRAY}") for name in draft), bool, len(draft))
    count = int(is_array.sum())
    if 0 < count < len(draft) and not globs.spells(ARRAY, draft.name(is_array.argmax())):
        unwanted = ~is_array if count > 10 * (len(draft) - count) else is_array
        example = draft.name(unwanted.argmax())
        draft.note(f"left out, as the others are the images: files such as {example}, in {draft.places(unwanted)}")
        draft.leave_out(unwanted)


def _why_none(path: Path, documents: Files, globs: Globs) -> str:
    if globs:
        return f"no images in {path} are left by --include and --exclude"
    tables = [name for name in decoded(documents.names) if suffix_of(name) in TABLE_SUFFIXES]
    if tables and path.is_dir():
        return f"no images in {path}; to use a file in it, name that file, such as {path / tables[0]}"
    return f"no images in {path}" + (f", only files such as {documents.name(0)}" if len(documents) else "")


def _name_numbered_classes(draft: Draft, documents: Files, *, is_packed: bool) -> Files:
    """Returns the other documents."""
    root = Path(documents.root)
    names: list[str] = []
    lists = [name for name in NAME_LISTS if (root / name).is_file()][:1] or [
        name for name in decoded(documents.names) if name.rpartition("/")[2] in NAME_LISTS and (root / name).is_file()
    ]
    draft.packed_bands = () if is_packed else None
    if is_packed and (root / PACK_RECORD).is_file():
        names = _read_pack_record(draft, root / PACK_RECORD)
    elif lists:
        names, *others = (_read_names(draft, root / name) for name in lists)
        if any(other != names for other in others):
            draft.warn(f"{few(lists)} number the classes differently: write all shards by one list")
    draft.name_classes(names)
    is_other = [name not in (*lists, *NAME_LISTS, PACK_RECORD) for name in decoded(documents.names)]
    return documents.take(np.flatnonzero(is_other))


def _read_names(draft: Draft, path: Path) -> list[str]:
    draft.depends_on(path)
    encoding = encoding_of(opener(path), path)
    draft.account.notes += encoding_notes(path.name, opener(path), encoding)
    return [line.strip() or str(n) for n, line in enumerate(path.read_text(encoding).rstrip().split("\n"))]


def _read_pack_record(draft: Draft, path: Path) -> list[str]:
    """Returns the names of the classes or tags."""
    draft.depends_on(path)
    try:
        record = json.loads(path.read_bytes())
        names: list[str] = record["classes"] or record["tags"]
        draft.packed_bands = tuple(record["bands"]) if record["bands"] else None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is damaged: pack the data again") from None
    draft.account.has_chosen_labels = record.get("has_chosen_labels", False)
    draft.account.packed_band_names = record.get("band_names") or ()
    for doubt in record.get("doubts", ()):
        draft.warn(f"pack the original again, with this settled: {doubt}")
    if record["tags"]:  # an image's label is the numbers of its tags, in brackets
        draft.labels = draft.labels.map(lambda label: tuple(names[n] for n in json.loads(str(label))))
    return names


def _note_unread(draft: Draft, documents: Files) -> None:
    """Files that may hold images in a format that is not read, and that outweigh a tenth of those that are."""
    is_unread = np.fromiter((suffix_of(name) in _UNREAD_IMAGES for name in decoded(documents.names)), bool)
    if 10 * documents.sizes[is_unread].sum() > draft.files.sizes.sum():
        draft.note(f"{few(decoded(documents.names.filter(is_unread)))} can't be read: convert or --exclude them")
