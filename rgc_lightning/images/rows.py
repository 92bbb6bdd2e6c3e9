"""List the images that one table names, or a table for each split."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rgc_lightning.images.columns import Columns, LabelOptions, find_columns, key_of, read_split
from rgc_lightning.images.labels import JOINER, Cells, parts_of, read_labels
from rgc_lightning.images.listing import Listing, Sample, Task, examples, tidy, visible_files
from rgc_lightning.images.lookup import match_images, with_forward_slashes
from rgc_lightning.images.names import PRECEDENCE, split_named_in
from rgc_lightning.images.splits import with_splits_of_paths
from rgc_lightning.images.table import Table


class _Row(NamedTuple):
    source: str
    names: tuple[str]
    split: str | None
    group: str | None
    cells: Cells


def list_rows(tables: list[tuple[Table, str | None]], folder: Path, options: LabelOptions) -> Listing:
    """List the rows of `tables`, each with the split that it is for, whose images are under `folder`."""
    rows, notes = _read_rows(tables, folder, options)
    paths = _locate(rows, folder, options.legacy)
    if not any((folder / path).is_file() for path in paths):
        raise ValueError(
            f"None of the files in {tables[0][0].path}, such as {rows[0].names[0]!r}, is under {folder}. Name their "
            "folder with --data.images, or their column with --data.path_column."
        )
    samples = [
        Sample(path, " ".join(row.cells.texts.values()), row.split, row.group)
        for path, row in zip(paths, rows, strict=True)
    ]
    if not options.legacy and options.split_column != "":
        samples = with_splits_of_paths(samples)

    # In a multi-label table an empty cell is a label too, so there it takes a whole split of them.
    is_test_labelled = any(sample.label.strip() for sample in samples if sample.split == "test")
    keeps_empty = is_test_labelled and options.task == "multilabel"
    kept = [index for index, each in enumerate(samples) if each.split != "test" or each.label.strip() or keeps_empty]
    if len(kept) < len(rows):
        notes.append(f"Ignored {len(rows) - len(kept):,} test rows with no label.")
    task, texts, declared = read_labels([rows[index].cells for index in kept], options.task)
    labelled = [(samples[index]._replace(label=text), rows[index]) for index, text in zip(kept, texts, strict=True)]
    if options.task == "auto" and task != "multiclass":
        notes.append(f"The task is {task}; --data.task sets another.")
    return Listing(folder, _each_image_once(labelled, task, notes), declared, notes, task)


def _read_rows(
    tables: list[tuple[Table, str | None]], folder: Path, options: LabelOptions
) -> tuple[list[_Row], list[str]]:
    (first, split), *others = tables
    columns = find_columns(first, options)
    rows, notes = list(_rows_of(first, columns, split, folder)), columns.describe(first.header)
    for table, split in others:
        # The other column of a test table is not its label just for being the only one.
        keys = set(map(key_of, table.header))
        shared = tuple(name for index in columns.labels if key_of(name := first.header[index]) in keys)
        if split == "test" and not shared:
            notes.append(f"Ignored {table.path.name}, which has no labels.")
            continue
        found = find_columns(table, replace(options, label_columns=shared) if len(columns.labels) == 1 else options)
        if len(columns.labels) == 1:
            table.header[found.labels[0]] = first.header[columns.labels[0]]
        rows += _rows_of(table, found, split, folder)
    return rows, notes


def _rows_of(table: Table, columns: Columns, split: str | None, folder: Path) -> Iterator[_Row]:
    source = table.path.relative_to(folder).as_posix() if table.path.is_relative_to(folder) else table.path.name
    for line, row in table.rows.items():
        place = f"{table.path}, line {line}"
        try:
            if not row[columns.path]:
                raise ValueError("the path is empty")
            stated = None if columns.split is None else read_split(table.header[columns.split], row[columns.split])
        except ValueError as error:
            raise ValueError(f"{place}: {error}.") from None
        cells = Cells(place, {table.header[index]: row[index] for index in columns.labels}, table.delimiter == ";")
        group = None if columns.group is None else row[columns.group] or None
        yield _Row(source, (with_forward_slashes(row[columns.path]),), stated or split, group, cells)


def _locate(rows: list[_Row], folder: Path, legacy: bool) -> list[str]:
    """Return the file of each row: at its path from the table, or else the one whose path ends as the row's does."""
    paths = [posixpath.join(posixpath.dirname(row.source), row.names[0]) for row in rows]
    is_found = [(folder / path).is_file() for path in paths]
    if not legacy:
        paths = [path.removeprefix(f"{folder.as_posix()}/") for path in paths]  # so that the folder can be moved
    if all(is_found):
        return paths
    # The ids of Kaggle's train.csv may recur among the test images.
    hinted = [row._replace(split=row.split or split_named_in(row.source)) for row in rows]
    matched = match_images(hinted, list(visible_files(folder)))
    return [path if found else match for path, found, match in zip(paths, is_found, matched, strict=True)]


def _each_image_once(labelled: list[tuple[Sample, _Row]], task: Task, notes: list[str]) -> list[Sample]:
    kept: dict[str, Sample] = {}
    shared = []
    for sample, row in sorted(labelled, key=lambda pair: PRECEDENCE.index(pair[0].split)):
        earlier = kept.get(sample.path, sample)
        if task == "multilabel":  # a row for each label
            sample = sample._replace(label=JOINER.join(sorted({*parts_of(earlier.label), *parts_of(sample.label)})))
        if earlier.group != sample.group or (earlier.label != sample.label and task != "multilabel"):
            raise ValueError(
                f"{row.cells.place}: {sample.path!r} is listed before, with another label or group. If an image has "
                "several labels, pass --data.task multilabel."
            )
        if earlier.split != sample.split:
            shared.append(sample.path)
        kept[sample.path] = sample
    if shared:
        notes.append(f"In several splits, so kept only in test, or else in val: {examples(shared)}.")
    return sorted(kept.values(), key=lambda sample: tidy(sample.path))
