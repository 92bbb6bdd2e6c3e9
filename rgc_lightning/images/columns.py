"""Which column of a table holds the paths, the labels, the splits and the groups."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rgc_lightning.images.labels import truth
from rgc_lightning.images.listing import Task, examples, is_image
from rgc_lightning.images.names import SPLIT_NAMES, split_named_in
from rgc_lightning.images.table import Table

# The headers that each column goes by, most telling first, in lower case and without punctuation.
_PATH = ("path", "filepath", "filepaths", "imagepath", "file", "filename", "imagename", "image", "img", "imageid", "id")
_LABEL = ("label", "labels", "class", "classname", "category", "target")
_SPLIT = ("split", "subset", "set", "isvalid")
_GROUP = ("group", "groupid")
# Format 1 did not know these.
_MORE_SPLIT = ("partition", "isval", "isvalidation", "istest", "istrain", "istraining", "istrainingimage")
_MORE_GROUP = ("patientid", "patient", "subjectid", "lesionid")
_PROSE = re.compile(r"(text|caption|prompt|description|sentence|comment|remark|note)s?|objects")
_CELL_SPLITS = SPLIT_NAMES | {"validate": "val", "eval": "val", "evaluation": "val", "trainval": "train"}


@dataclass(frozen=True)
class LabelOptions:
    """What the user says about the labels. A column that is None is looked for, and one that is "" is not used."""

    task: Task | Literal["auto"] = "auto"
    path_column: str | None = None
    label_columns: tuple[str, ...] = ()
    split_column: str | None = None
    group_column: str | None = None
    legacy: bool = False

    def count_known(self, header: list[str]) -> int:
        """Return how many of the path and the label `header` has a name for."""
        keys, paths = set(map(key_of, header)), [self.path_column] if self.path_column else _PATH
        return sum(not keys.isdisjoint(map(key_of, names)) for names in (paths, self.label_columns or _LABEL))


class Columns(NamedTuple):
    path: int
    labels: list[int]
    split: int | None
    group: int | None

    def describe(self, header: list[str]) -> list[str]:
        used: dict[str, list] = {"path": [self.path], "label": self.labels}
        used |= {"split": [self.split], "group": [self.group]}
        names = {role: [header[index] for index in each if index is not None] for role, each in used.items()}
        notes = ["Columns: " + ", ".join(f"{role} is {examples(each)}" for role, each in names.items() if each) + "."]
        ignored = [name for name in header if name and all(name not in each for each in names.values())]
        return notes + ([f"Ignored columns: {examples(ignored)}."] if ignored else [])


def key_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def find_path_column(table: Table, options: LabelOptions) -> int | None:
    """Return the column with a usual name, or else the one that holds the names of image files."""
    if options.path_column:
        return _asked(table, options.path_column, "path")
    named = _named(table, _PATH)
    if options.legacy or (named is not None and _holds_files(table, named)):
        return named
    of_files = [index for index in range(len(table.header)) if _holds_files(table, index)]
    return next((index for index in of_files if "mask" not in table.header[index].lower()), named)


def find_columns(table: Table, options: LabelOptions) -> Columns:
    if any(map(is_image, table.header)):
        raise ValueError(f"{table.path} has no header. Add a first line that names the columns, such as path,label.")
    if not table.rows:
        raise ValueError(f"{table.path} has no rows.")
    if (path := find_path_column(table, options)) is None:
        raise _not_found(table, "Found no column of paths")
    labels = [_asked(table, name, "label") for name in options.label_columns]
    if not labels and (named := _named(table, _LABEL)) is not None:
        labels = [named]
    free = [index for index, name in enumerate(table.header) if index not in (path, *labels) and _is_named(name)]

    split = _chosen(table, options.split_column, "split", _SPLIT + (() if options.legacy else _MORE_SPLIT), free)
    if split is None and options.split_column is None and not options.legacy:
        split = next((index for index in free if _holds_splits(table, index)), None)
    group = _chosen(table, options.group_column, "group", _GROUP + (() if options.legacy else _MORE_GROUP), free)
    if not labels:
        labels = [index for index in free if index not in (split, group)]
        labels = [index for index in labels if options.legacy or not _holds_no_labels(table, index)]
        # One other column, as in Kaggle's "id,breed", or a column of 0 and 1 for each class.
        if len(labels) != 1 and not (labels and all(None not in map(truth, table.column(each)) for each in labels)):
            raise _not_found(table, "Cannot tell which column holds the labels")
    return Columns(path, labels, split, group)


def read_split(header: str, cell: str) -> str | None:
    """Return the split that `cell` states in the column `header`, which may be one of booleans such as `is_valid`."""
    if not cell:
        return None
    flagged = split_named_in(key_of(header).removeprefix("is"))
    if flagged and truth(cell) is not None:
        return flagged if truth(cell) else "test" if flagged == "train" else "train"
    if split := _split_in(cell):
        return split
    raise ValueError(f'the split {cell!r} is none of train, val and test. To ignore it, pass --data.split_column ""')


def _split_in(cell: str) -> str | None:
    return _CELL_SPLITS.get(cell.lower()) or split_named_in(re.sub("(?<=[a-z])(?=[A-Z])", " ", cell))


def _is_named(header: str) -> bool:
    return bool(key_of(header)) and not header.startswith("Unnamed: ")  # pandas' index


def _holds_no_labels(table: Table, index: int) -> bool:
    """Return whether a column is of captions, remarks or other files."""
    cells = list(table.column(index))
    is_named_so = bool(_PROSE.fullmatch(key_of(table.header[index]))) and None in map(truth, cells)
    are_sentences = len(set(cells)) == len(cells) and sum(cell.count(" ") for cell in cells) >= 4 * len(cells)
    return is_named_so or are_sentences or _holds_files(table, index)


def _holds_files(table: Table, index: int) -> bool:
    return 2 * sum(map(is_image, table.column(index))) > len(table.rows)


def _holds_splits(table: Table, index: int) -> bool:
    cells = set(table.column(index)) - {""}
    splits = [split for split in map(_split_in, cells) if split] if len(cells) < 10 else []
    return "train" in splits and len(set(splits)) > 1 and 2 * len(splits) > len(cells)


def _chosen(table: Table, asked: str | None, role: str, names: tuple[str, ...], free: list[int]) -> int | None:
    if asked is not None:
        return _asked(table, asked, role) if asked else None
    return index if (index := _named(table, names)) in free else None


def _asked(table: Table, name: str, role: str) -> int:
    if (index := table.header.index(name) if name in table.header else _named(table, (key_of(name),))) is None:
        raise _not_found(table, f"Found no {role} column {name!r}")
    return index


def _named(table: Table, names: tuple[str, ...]) -> int | None:
    keys = list(map(key_of, table.header))
    name = next((name for name in names if name in keys), None)
    if name and keys.count(name) > 1:
        raise ValueError(f"{table.path}: a column name stands twice in {table.header}.")
    return keys.index(name) if name else None


def _not_found(table: Table, problem: str) -> ValueError:
    return ValueError(
        f"{problem} in {table.path}, whose columns are {examples(filter(None, table.header), 40)}. Name them with "
        "--data.path_column and --data.label_column, and optionally --data.split_column and --data.group_column."
    )
