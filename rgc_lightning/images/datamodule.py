"""What the data modules share: the split, the cache, the loaders and what a checkpoint remembers of them."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from rgc_lightning.images import cache, summary
from rgc_lightning.images.dataset import DecodedSet, EachRowOnce, already_batched
from rgc_lightning.images.decode import Decoder
from rgc_lightning.images.listing import Listing, Sample, examples, in_natural_order
from rgc_lightning.images.partition import Partition
from rgc_lightning.images.provenance import Provenance, digest
from rgc_lightning.images.spec import InputSpec
from rgc_lightning.output.console import say
from rgc_lightning.output.spreadsheet import write_csv
from rgc_lightning.ranges import expect

_Set = TypeVar("_Set", bound=DecodedSet)


class SplitDataModule(LightningDataModule, ABC, Generic[_Set]):
    """Image files in train, val and test, decoded once. A subclass lists them and turns them into batches."""

    _unit: ClassVar[str]  # what carries a label

    def __init__(
        self,
        root: str | Path,
        image_size: int | None,
        batch_size: int,
        val_fraction: float,
        split_seed: int,
        images: str | Path | None,
        cache_dir: str | Path | None,
        cache_gb: float,
    ) -> None:
        super().__init__()
        expect("at least 1", image_size=image_size, batch_size=batch_size)
        expect("at least 0 and under 1", val_fraction=val_fraction)
        self.root = Path(root).expanduser().absolute()
        self.images = None if images is None else Path(images).expanduser().absolute()
        self.image_size, self.batch_size = image_size, batch_size
        self.val_fraction, self.split_seed = val_fraction, split_seed
        self.cache_dir = cache.default_folder() if cache_dir is None else Path(cache_dir).expanduser()
        self.cache_gb = cache_gb
        self._told: tuple[LightningModule | None, InputSpec] = None, InputSpec()
        self._resumed: Provenance | None = None
        self._latest: Partition | None = None

    @abstractmethod
    def _list(self) -> Listing:
        """List `root`, which exists."""

    @abstractmethod
    def _count_labels(self, samples: list[Sample]) -> Counter[str]:
        """Count the labels that the listing gives `samples`."""

    def _count_usable(self, dataset: _Set) -> Counter[str]:
        """Count the labels that are left once the images have been read."""
        return self._count_labels(dataset.samples)

    @abstractmethod
    def _decoder(self, split: str) -> Decoder: ...

    @abstractmethod
    def _create_set(self, split: str, samples: list[Sample], scan: cache.Scan, device: torch.device) -> _Set: ...

    @abstractmethod
    def _check_trainable(self, dataset: _Set) -> None: ...

    @cached_property
    def listing(self) -> Listing:
        if not self.root.exists():
            raise FileNotFoundError(f"The data root {self.root} does not exist.")
        return self._list()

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
        labels = self._count_labels([sample for sample in self.listing.samples if sample.split in (None, "train")])
        return in_natural_order({*labels, *self.listing.empty_classes})

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def samples(self) -> list[Sample]:
        """Every sample with its split: the data's own, a checkpoint's, or a new stratified one."""
        return self._partition.samples

    def fingerprint(self) -> str:
        """Return a digest of the files, their labels and their splits."""
        described = [(*sample, digest(self.listing.folder / sample.path)) for sample in self.samples]
        return hashlib.sha256(ascii(described).encode()).hexdigest()

    def dataset(self, split: str) -> _Set:
        """Return the readable images of "train", "val" or "test", decoding them unless they are cached."""
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        decoder, names, decoded = self._decoder(split), self.class_names, self._partition.decoded
        key = split, self._is_fitting, decoder, device, *names
        if key not in decoded:
            samples = self._samples_of(split)
            if unknown := in_natural_order(self._count_labels(samples).keys() - set(names)):
                raise ValueError(f"The {split} images have classes that training does not: {examples(unknown)}.")
            paths = [self.listing.folder / sample.path for sample in samples]
            in_use = {each.cache_file for each in decoded.values()}
            scan = cache.scan(paths, decoder, self.cache_dir, int(self.cache_gb * 1e9), in_use)
            decoded[key] = self._create_set(split, samples, scan, device)
            say("\n".join(self._describe(split, decoded[key])))
        dataset = decoded[key]
        if dataset.unreadable and not len(dataset):
            path, reason = next(iter(dataset.unreadable.items()))
            raise ValueError(f"None of the {split} images can be read. The first is {path}: {reason}.")
        return dataset

    def write_split(self, folder: Path) -> None:
        """Write split.csv and, if training or validation leaves any file out, unreadable.csv."""
        write_csv(folder / "split.csv", Sample._fields, self.samples)
        if unreadable := self.dataset("train").unreadable | self.dataset("val").unreadable:
            write_csv(folder / "unreadable.csv", ["path", "error"], unreadable.items())

    @override
    def prepare_data(self) -> None:
        for note in self.listing.notes:
            say(note)
        if self._is_fitting:
            self._check_trainable(self.dataset("train"))
            self.dataset("val")

    @override
    def train_dataloader(self) -> DataLoader:
        dataset = self.dataset("train")
        # A short last batch makes a noisy step, and BatchNorm fails on a single row.
        whole, rest = divmod(math.ceil(len(dataset) / self._ranks[0]), self.batch_size)
        drop_last = whole > 0 and 0 < 2 * rest <= self.batch_size
        if self.trainer is None:
            return DataLoader(dataset, self.batch_size, shuffle=True, drop_last=drop_last, collate_fn=already_batched)
        # On one device too: its order depends only on the seed and the epoch, so a resumed run sees the same batches.
        sampler: Any = DistributedSampler(dataset, *self._ranks, seed=int(os.environ.get("PL_GLOBAL_SEED", 0)))
        return self._loader(dataset, sampler, drop_last)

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
        return self._partition.provenance._asdict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = Provenance.read(state_dict)

    @property
    def _module(self) -> LightningModule | None:
        return self.trainer.lightning_module if self.trainer else None

    @property
    def _ranks(self) -> tuple[int, int]:
        return (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)

    @property
    def _is_fitting(self) -> bool:
        return self.trainer is None or self.trainer.state.fn == "fit"

    @property
    def _partition(self) -> Partition:
        """The split of the checkpoint that is being resumed or scored, or that the model came from, or a new one."""
        earlier = self._resumed or self.spec.provenance
        if self._latest is None or not self._latest.follows(earlier):
            self._latest = Partition(self.root, self.listing, earlier, self.val_fraction, self.split_seed)
        return self._latest

    def _samples_of(self, split: str) -> list[Sample]:
        given = {sample.split for sample in self.listing.samples}
        if self._is_fitting:
            if self._resumed and self._partition.is_other_data:
                raise ValueError(
                    f"{self.root} does not hold the checkpoint's images. To start on new ones, use --model.weights."
                )
        elif given == {None} and self._partition.is_other_data:
            say("This is not the data that the checkpoint was split from, so all of it is scored.")
            return self.listing.samples
        if split == "test" and "test" not in given:
            say("The data has no test split, so the validation split stands in.")
            split = "val"
        return [sample for sample in self.samples if sample.split == split]

    def _evaluation_loader(self, split: str) -> DataLoader:
        return self._loader(self.dataset(split), EachRowOnce(self.dataset(split), *self._ranks))

    def _loader(self, dataset: _Set, sampler: DistributedSampler[int], drop_last: bool = False) -> DataLoader:
        # With a generator of its own, starting a loader draws nothing from the stream that augmentation uses.
        return DataLoader(
            dataset,
            self.batch_size,
            sampler=sampler,
            drop_last=drop_last,
            collate_fn=already_batched,
            generator=torch.Generator(),
        )

    def _describe(self, split: str, dataset: _Set) -> Iterator[str]:
        counts = self._count_usable(dataset)
        yield summary.size_of(split, dataset, counts, self._unit)
        if split == "train":
            yield from summary.classes_of(self.class_names, counts, self._unit)
        else:
            trained_on = self._partition.earlier or self._partition.provenance
            trained_files = trained_on.count_trained(dataset.folder, dataset.samples)
            yield from summary.leaks_into(dataset, self.samples, trained_files)
        yield from summary.left_out_of(dataset)
