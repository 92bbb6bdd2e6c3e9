"""What the data modules share: the split, the cache, the loaders and what a checkpoint remembers of them."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, override

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader

from rgc_lightning.arguments import expect, expect_one_of
from rgc_lightning.console import progress, say
from rgc_lightning.images import cache, summary
from rgc_lightning.images.dataset import DecodedSet, Source
from rgc_lightning.images.decode import INFO, Decoder, Glance, digest_of_file
from rgc_lightning.images.decoding import Decoding
from rgc_lightning.images.listing import Listing, Sample, Task, examples, in_natural_order
from rgc_lightning.images.loaders import evaluation_loader, training_loader
from rgc_lightning.images.partition import Partition
from rgc_lightning.images.provenance import Provenance
from rgc_lightning.images.spec import InputSpec
from rgc_lightning.output.spreadsheet import write_csv

Choice = bool | Literal["auto"]
_FIRST_LOOK = 64  # training images from which the decoding is chosen, before all of them confirm it


class SplitDataModule[Images: DecodedSet](LightningDataModule, ABC):
    """Image files in train, val and test, decoded once. A subclass lists them and turns them into batches."""

    _unit: ClassVar[str]  # what carries a label

    def __init__(
        self,
        root: str | Path,
        *,
        image_size: int | None,
        batch_size: int,
        val_fraction: float,
        split_seed: int,
        flip: Choice,
        images: str | Path | None,
        cache_dir: str | Path | None,
        cache_gb: float,
        group_copies: bool,
        pixel_range: list[float] | None,
        legacy: bool,
    ) -> None:
        super().__init__()
        expect("at least 1", image_size=image_size, batch_size=batch_size)
        expect("at least 0 and under 1", val_fraction=val_fraction)
        expect_one_of((True, False, "auto"), flip=flip)
        if pixel_range is not None and not (len(pixel_range) == 2 and 0 < pixel_range[1] - pixel_range[0] < math.inf):
            raise ValueError(f"Expected `pixel_range` to be [low, high], such as [0, 4095], got {pixel_range}.")
        self.root = Path(root).expanduser().absolute()
        self.images = None if images is None else Path(images).expanduser().absolute()
        self.image_size, self.batch_size, self.flip = image_size, batch_size, flip
        self.val_fraction, self.split_seed, self.group_copies = val_fraction, split_seed, group_copies
        self.pixel_range = None if pixel_range is None else (float(pixel_range[0]), float(pixel_range[1]))
        self.cache_dir = cache.default_folder() if cache_dir is None else Path(cache_dir).expanduser()
        self.cache_gb, self.legacy = cache_gb, legacy
        self._told: tuple[LightningModule | None, InputSpec] = None, InputSpec()
        self._resumed: Provenance | None = None
        self._listings: dict[bool, Listing] = {}
        self._latest: Partition | None = None
        self._scans: dict[str, tuple[Any, cache.Scan]] = {}  # the latest of each split, with what was asked for
        self._said: set[str] = set()

    @abstractmethod
    def _list(self) -> Listing:
        """List `root`, which exists."""

    @abstractmethod
    def _count_labels(self, samples: list[Sample]) -> Counter[str]:
        """Count the labels that the listing gives `samples`."""

    def _count_usable(self, dataset: Images) -> Counter[str]:
        """Count the labels that are left once the images have been read."""
        return self._count_labels(dataset.samples)

    @abstractmethod
    def _decoder(self, split: str, decoding: Decoding) -> Decoder: ...

    @abstractmethod
    def _create_set(self, split: str, source: Source) -> Images: ...

    @abstractmethod
    def _check_trainable(self, dataset: Images) -> None: ...

    def _suited(self, decoding: Decoding, infos: np.ndarray) -> Decoding:
        """Return `decoding` as the arguments, or else the `infos` of training images, change it."""
        return replace(decoding, pixel_range=self.pixel_range) if self.pixel_range else decoding.with_range_of(infos)

    @property
    def listing(self) -> Listing:
        listing, task = self._listings.get(self._is_legacy), self._known_task
        if listing is None or task not in (None, listing.task):
            if not self.root.exists():
                raise FileNotFoundError(f"The data root {self.root} does not exist.")
            listing = self._listings[self._is_legacy] = self._list()
        return listing

    def configure(self, spec: InputSpec) -> None:
        """Take the classes, the preprocessing and the split that a model needs. The built-in models call this."""
        self._told = self._module, spec

    @property
    def spec(self) -> InputSpec:
        """What `configure` was given, unless that was for another model than the Trainer's present one."""
        model, spec = self._told
        return spec if model is None or model is self._module else InputSpec()

    @property
    def class_names(self) -> list[str]:
        """The model's class names if it has any, else the training split's. Labels are matched by name."""
        if names := self.spec.class_names:
            return names
        derived, listing = self._partition.derived, self.listing
        if ("names",) not in derived:
            labels = self._count_labels([sample for sample in listing.samples if sample.split in (None, "train")])
            derived["names",] = in_natural_order({*labels, *listing.declared})
        return derived["names",]

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def samples(self) -> list[Sample]:
        """Every sample with its split: the data's own, a checkpoint's, or a new stratified one."""
        return self._partition.samples

    @property
    def decoding(self) -> Decoding:
        """That of the checkpoint which is resumed or scored, or else what suits the training images."""
        known = self._known_decoding
        if self._is_legacy or (known and (self._resumed or not self._is_fitting)):
            return known or Decoding(legacy=True)
        derived = self._partition.derived
        if ("decoding", known) not in derived:
            decoding, train = known or Decoding(), self._expected("train")
            decoding = self._suited(decoding, np.zeros(0, INFO))
            for samples in (train[:: len(train) // _FIRST_LOOK + 1], train):
                decoding = self._suited(decoding, self._inspect(samples, "train", decoding))
            derived["decoding", known] = derived["decoding", decoding] = decoding
        return derived["decoding", known]

    @property
    def cache_files(self) -> list[Path]:
        """The files of the cache that this data module reads from."""
        return [file for _, scan in self._scans.values() for file in scan.files]

    @property
    def memorised(self) -> frozenset[str]:
        """The paths whose labels the starting backbone may remember, because an earlier run fine-tuned it on them."""
        return self._partition.inherited if self._partition.lineage.is_fine_tuned else frozenset()

    def groups_of(self, samples: list[Sample]) -> torch.Tensor:
        """Return an id [N] for training and validation `samples`, which copies and rows of one stated group share."""
        return torch.tensor(self._partition.groups_of(samples, np.zeros(0, INFO)), dtype=torch.int64)

    def fingerprint(self) -> str:
        """Return a digest of the files, their labels and the splits that they state. Nothing is decoded."""
        folder, legacy = self.listing.folder, self._is_legacy
        samples = self._partition.expected if legacy else self.listing.samples
        described = [(*sample, digest_of_file(folder / sample.path, legacy)) for sample in progress(samples, "Hashing")]
        return hashlib.sha256(ascii(described).encode()).hexdigest()

    def dataset(self, split: str) -> Images:
        """Return the readable images of "train", "val" or "test", decoding them unless they are cached."""
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        decoder, derived = self._decoder(split, self.decoding), self._partition.derived
        key = split, self._is_fitting, decoder, device, *self.class_names
        if key not in derived:
            derived[key] = self._new_set(split, decoder, device)
            self._say_once("\n".join(self._describe(split, derived[key])))
        dataset = derived[key]
        if dataset.unreadable and not len(dataset):
            path, reason = next(iter(dataset.unreadable.items()))
            raise ValueError(f"None of the {split} images can be read. The first is {path}: {reason}.")
        return dataset

    def write_split(self, folder: Path) -> None:
        """Write split.csv, and unreadable.csv and copies.csv if they have anything to list."""
        write_csv(folder / "split.csv", Sample._fields, self.samples)
        if unreadable := self.dataset("train").unreadable | self.dataset("val").unreadable:
            write_csv(folder / "unreadable.csv", ["path", "error"], unreadable.items())
        summary.write_copies(folder, self.dataset("val").copies)

    @override
    def prepare_data(self) -> None:
        for note in self.listing.notes:
            self._say_once(note)
        if self._is_fitting:
            self._check_trainable(self.dataset("train"))
            self.dataset("val")

    @override
    def train_dataloader(self) -> DataLoader:
        return training_loader(self.dataset("train"), self.batch_size, self.trainer)

    @override
    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._evaluation_loader("val") if len(self.dataset("val")) else []

    @override
    def test_dataloader(self) -> DataLoader:
        if not len(self.dataset("test")):
            raise ValueError(f"{self.root} has no image to test on.")
        return self._evaluation_loader("test")

    @override
    def state_dict(self) -> dict[str, Any]:
        has_trained = bool(self.trainer and self.trainer.global_step)
        return self._partition.provenance(self.decoding, has_trained).state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = Provenance.read(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scans": {}}  # a spawned process maps the cache again rather than receiving a copy

    @property
    def _module(self) -> LightningModule | None:
        return self.trainer.lightning_module if self.trainer else None

    @property
    def _is_fitting(self) -> bool:
        return self.trainer is None or self.trainer.state.fn == "fit"

    @property
    def _will_train(self) -> bool:
        return self.trainer is None or self.trainer.max_epochs != 0

    @property
    def _known_decoding(self) -> Decoding | None:
        return self._resumed.decoding if self._resumed else self.spec.decoding

    @property
    def _known_task(self) -> Task | None:
        return "multiclass" if self._is_legacy else self._resumed.task if self._resumed else self.spec.task

    @property
    def _is_legacy(self) -> bool:
        return known.legacy if (known := self._known_decoding) else self.legacy

    @property
    def _partition(self) -> Partition:
        """The split of the checkpoint that is being resumed or scored, or that the model came from, or a new one."""
        earlier, listing = self._resumed or self.spec.provenance, self.listing
        if self._latest is None or not self._latest.follows(listing, earlier):
            rules = self.val_fraction, self.split_seed, self.group_copies and not self._is_legacy
            self._latest = Partition(self.root, listing, earlier, *rules, self._inspect)
        return self._latest

    def _say_once(self, message: str) -> None:
        if message not in self._said:  # each backbone that is ranked gets data sets of its own
            say(message)
        self._said.add(message)

    def _expected(self, split: str) -> list[Sample]:
        return [sample for sample in self._partition.expected if sample.split == split]

    def _inspect(self, samples: list[Sample], split: str, decoding: Decoding | None = None) -> np.ndarray:
        """Return the INFO of `samples` that are expected in `split`. Keep their pixels if this stage will use them."""
        partition, decoding = self._partition, decoding or self.decoding
        if self._is_fitting:
            return self._scan(samples, split, self._decoder(split, decoding)).infos
        stage = "test" if self.trainer and self.trainer.state.fn == "test" else "val"
        is_whole = partition.seems_other_data and partition.stated == {None}
        is_scored = is_whole or (split == "val" and (stage == "val" or "test" not in partition.stated))
        return self._scan(samples, split, self._decoder(stage, decoding) if is_scored else Glance(decoding)).infos

    def _scan(self, samples: list[Sample], split: str, decoder: Decoder) -> cache.Scan:
        request = self._partition, decoder, [sample.path for sample in samples]
        if split not in self._scans or self._scans[split][0] != request:
            self._scans.pop(split, None)
            limit = int(self.cache_gb * 1e9)
            self._scans[split] = (
                request,
                cache.scan(self.listing.folder, request[2], decoder, self.cache_dir, limit, self.cache_files),
            )
        return self._scans[split][1]

    def _new_set(self, split: str, decoder: Decoder, device: torch.device) -> Images:
        samples, partition = self._samples_of(split), self._partition
        if unknown := in_natural_order(self._count_labels(samples).keys() - set(self.class_names)):
            raise ValueError(f"The {split} images have classes that training does not: {examples(unknown)}.")
        scan = self._scan(samples, split, decoder)
        groups = partition.groups_of(samples, scan.infos)
        dataset = self._create_set(split, Source(self.listing.folder, samples, groups, decoder, scan, device))
        if split != "train":
            dataset.copies = partition.copies_in_training(samples, scan.infos)
        elif self.flip == "auto" and not self._is_legacy and self._will_train:
            dataset.choose_flip()
        else:
            dataset.flip = bool(self.flip)
        return dataset

    def _samples_of(self, split: str) -> list[Sample]:
        partition = self._partition
        if self._is_fitting:
            if self._resumed and partition.is_other_data:
                raise ValueError(
                    f"{self.root} does not hold the checkpoint's images. To start on new ones, use --model.weights."
                )
        elif partition.stated == {None} and partition.is_other_data:
            say("This is not the data that the checkpoint was split from, so all of it is scored.")
            return self.listing.samples
        if split == "test" and "test" not in partition.stated:
            say("The data has no test split, so the validation split stands in.")
            split = "val"
        return [sample for sample in self.samples if sample.split == split]

    def _evaluation_loader(self, split: str) -> DataLoader:
        return evaluation_loader(self.dataset(split), self.batch_size, self.trainer)

    def _describe(self, split: str, dataset: Images) -> Iterator[str]:
        counts = self._count_usable(dataset)
        yield summary.size_of(split, dataset, counts, self._unit)
        if split == "train":
            yield from summary.classes_of(self.class_names, counts, self._unit)
            yield from summary.choices_for(dataset)
        else:
            yield from summary.leaks_into(dataset, self.samples)
        if split == "val" and (count := self._partition.withdrawn):
            yield f"  Validation images that go to training, because the weights were trained on them: {count:,}."
        if split == "val" and self._is_fitting and self.val_fraction and self._partition.inherited and not len(dataset):
            yield "  No image is left to validate on, because the weights were trained on them."
        yield from summary.left_out_of(dataset)
