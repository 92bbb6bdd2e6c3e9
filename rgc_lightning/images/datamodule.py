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
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from rgc_lightning.images import cache, summary
from rgc_lightning.images.dataset import DecodedSet, EachRowOnce, already_batched
from rgc_lightning.images.decode import Decoder
from rgc_lightning.images.listing import Listing, Sample, examples, in_natural_order
from rgc_lightning.images.provenance import Provenance, digest
from rgc_lightning.images.splits import choose_validation, with_validation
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
        self._loaded: Provenance | None = None
        self._recorded: Provenance | None = None
        self._compared: tuple[Provenance, bool] | None = None
        self._split: tuple[Provenance | None, list[Sample]] | None = None
        self._sets: dict[tuple[Any, ...], _Set] = {}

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

    @property
    def class_names(self) -> list[str]:
        """The attached model's class names if it has any, else the training split's. Labels are matched by name."""
        if names := getattr(self._module, "class_names", None):
            return names
        labels = self._count_labels([sample for sample in self.listing.samples if sample.split in (None, "train")])
        return in_natural_order({*labels, *self.listing.empty_classes})

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def samples(self) -> list[Sample]:
        """Every sample with its split: the data's own, a checkpoint's, or a new stratified one."""
        if self._split is None or self._split[0] is not self._earlier:
            self._split = self._earlier, self._make_split(self._earlier)
        return self._split[1]

    def _make_split(self, earlier: Provenance | None) -> list[Sample]:
        samples = self.listing.samples
        if any(sample.split == "val" for sample in samples):
            return with_validation(samples, set())
        if earlier and self._is_same_data(earlier):
            return with_validation(samples, set(earlier.held_out))
        candidates = [sample for sample in samples if sample.split != "test"]
        return with_validation(samples, choose_validation(candidates, self.val_fraction, self.split_seed))

    def fingerprint(self) -> str:
        """Return a digest of the files, their labels and their splits."""
        described = [(*sample, digest(self.listing.folder / sample.path)) for sample in self.samples]
        return hashlib.sha256(ascii(described).encode()).hexdigest()

    def dataset(self, split: str) -> _Set:
        """Return the readable images of "train", "val" or "test", decoding them unless they are cached."""
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        decoder, names = self._decoder(split), self.class_names
        key = split, decoder, device, *names
        if key not in self._sets:
            samples = self._samples_of(split)
            if unknown := in_natural_order(self._count_labels(samples).keys() - set(names)):
                raise ValueError(f"The {split} images have classes that training does not: {examples(unknown)}.")
            paths = [self.listing.folder / sample.path for sample in samples]
            in_use = [each.cache_file for each in self._sets.values()]
            scan = cache.scan(paths, decoder, self.cache_dir, int(self.cache_gb * 1e9), in_use)
            self._sets[key] = self._create_set(split, samples, scan, device)
            say("\n".join(self._describe(split, self._sets[key])))
        if self._sets[key].unreadable and not len(self._sets[key]):
            path, reason = next(iter(self._sets[key].unreadable.items()))
            raise ValueError(f"None of the {split} images can be read. The first is {path}: {reason}.")
        return self._sets[key]

    def write_split(self, folder: Path) -> None:
        """Write split.csv and, if training or validation leaves any file out, unreadable.csv."""
        write_csv(folder / "split.csv", Sample._fields, self.samples)
        if unreadable := self.dataset("train").unreadable | self.dataset("val").unreadable:
            write_csv(folder / "unreadable.csv", ["path", "error"], unreadable.items())

    @override
    def prepare_data(self) -> None:
        for note in self.listing.notes:
            say(note)
        if self.trainer is None or self.trainer.state.fn == "fit":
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
        return self._provenance._asdict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._loaded is None or not self._loaded.is_recorded_in(state_dict):
            self._sets, self._recorded, self._loaded = {}, None, Provenance.read(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sets": {}}  # a spawned process maps the cache again rather than receiving a copy

    @property
    def _module(self) -> Any:
        return self.trainer.lightning_module if self.trainer else None

    @property
    def _ranks(self) -> tuple[int, int]:
        return (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)

    @property
    def _earlier(self) -> Provenance | None:
        """What the checkpoint that is being resumed or scored, or that the model came from, was trained on."""
        return self._loaded or getattr(self._module, "provenance", None)

    @property
    def _provenance(self) -> Provenance:
        self._recorded = self._recorded or Provenance.of(self.root, self.listing, self.samples)
        return self._recorded

    def _is_same_data(self, earlier: Provenance) -> bool:
        if self._compared is None or self._compared[0] is not earlier:  # the comparison reads the files
            self._compared = earlier, earlier.was_split_from(self.root, self.listing)
        return self._compared[1]

    def _samples_of(self, split: str) -> list[Sample]:
        given, earlier = {sample.split for sample in self.listing.samples}, self._earlier
        if self.trainer is None or self.trainer.state.fn == "fit":
            if self._loaded and not self._is_same_data(self._loaded):
                raise ValueError(
                    f"{self.root} does not hold the checkpoint's images. To start on new ones, use --model.weights."
                )
        elif earlier and given == {None} and not self._is_same_data(earlier):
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
            trained_files = (self._earlier or self._provenance).count_trained(dataset.folder, dataset.samples)
            yield from summary.leaks_into(dataset, self.samples, trained_files)
        yield from summary.left_out_of(dataset)
