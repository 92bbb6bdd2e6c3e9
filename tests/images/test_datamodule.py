"""What a model tells the data module, and the images' copy on the device."""

import platform
from pathlib import Path

import lightning as L
import pytest
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback

from rgc_lightning.finetune import ImageClassifier, ImageDataModule
from rgc_lightning.finetune.predict import predict
from rgc_lightning.images import cache
from rgc_lightning.images.decode import View
from rgc_lightning.images.preprocessing import Preprocessing
from rgc_lightning.training.checkpoints import read_checkpoint, read_tensors
from tests.photos import photo, photos
from tests.toys import trainer

ODD = {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6), "input_size": (3, 24, 24)}


class Plain(L.LightningModule):
    def setup(self, stage):
        self.model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=ODD)

    def training_step(self, batch, batch_idx):
        self.seen = self.trainer.train_dataloader.dataset.view.preprocessing
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def classifier(**options):
    return ImageClassifier("test_resnet", **{"pretrained": False, "image_size": 16, **options})


def test_a_plain_module_gets_its_timm_preprocessing_even_after_another_model():
    data, plain = ImageDataModule(photos("data")), Plain()
    trainer().fit(classifier(class_names=["red", "green", "blue"]), data)
    assert (data.class_names, data.preprocessing.size) == (["red", "green", "blue"], 16)
    trainer(max_epochs=1).fit(plain, data)
    assert (plain.seen.mean, plain.seen.std, plain.seen.size) == (ODD["mean"], ODD["std"], 24)
    assert data.class_names == ["blue", "green", "red"]


def test_each_split_is_decoded_once_at_the_models_size():
    trainer(max_epochs=1).fit(classifier(), ImageDataModule(photos("data"), augment=False))
    assert sorted(path.stat().st_size // (16 * 16 * 3) for path in cache.default_folder().glob("*.pixels")) == [6, 24]


def test_a_checkpoint_given_to_the_trainer_brings_its_size_and_split():
    run, trained = trainer(), ImageDataModule(photos("data"), split_seed=3)
    run.fit(classifier(), trained)
    run.save_checkpoint("model.ckpt")
    trainer().validate(classifier(image_size=32), data := ImageDataModule("data"), "model.ckpt", verbose=False)
    assert (data.dataset("val").view.preprocessing.size, data.samples) == (16, trained.samples)


def test_fitting_on_data_that_was_scored_whole_holds_images_out():
    run = trainer()
    run.fit(classifier(), ImageDataModule(photos("data")))
    run.save_checkpoint("model.ckpt")
    model, other = ImageClassifier.load("model.ckpt"), ImageDataModule(photos("other", suffix="jpg"))
    trainer().validate(model, other, verbose=False)
    assert len(other.dataset("val")) == 30
    trainer().fit(model, other)
    assert len(other.dataset("val")) == 6


def test_predict_goes_through_predict_step():
    class Sure(ImageClassifier):
        def predict_step(self, batch, batch_idx):
            return F.one_hot(torch.full((len(batch),), batch_idx), 2).float()

    model = Sure("test_resnet", class_names=["first", "second"], image_size=16, pretrained=False)
    found = predict(model, [photo("a.png"), photo("b.png")], top_k=1, batch_size=1)
    assert [each.top for each in found] == [[("first", 1.0)], [("second", 1.0)]]


def test_the_device_cache_gives_the_same_training_and_is_freed_after_fit(monkeypatch):
    weights, held = [], []
    for free in (0, 10**9):
        monkeypatch.setattr("rgc_lightning.training.device_cache.free_memory", lambda device, free=free: free)
        torch.manual_seed(0)
        model, data = classifier(), ImageDataModule(photos("data"), batch_size=8)
        watch = LambdaCallback(on_train_batch_start=lambda run, *_: held.append(is_held(run.datamodule)))
        trainer(watch, max_epochs=2).fit(model, data)
        weights.append(model.state_dict())
        assert not is_held(data)
    assert held == [False] * 8 + [True] * 4
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def is_held(data):
    return data.dataset("train")._on_device is not None


@pytest.fixture
def windows(monkeypatch):
    """Refuse to replace or delete a file that this process has mapped."""
    maps = Path("/proc/self/maps")
    if not maps.exists():
        pytest.skip("needs Linux's list of mapped files")

    def unless_mapped(real):
        def call(*paths, **options):
            if str(Path(paths[-1]).absolute()) in maps.read_text():
                raise PermissionError(f"{paths[-1]} is in use")
            return real(*paths, **options)

        return call

    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(Path, "replace", unless_mapped(Path.replace))
    monkeypatch.setattr(Path, "unlink", unless_mapped(Path.unlink))


def test_on_windows_a_checkpoint_that_was_read_can_be_replaced(windows):
    for name, value in (("last.ckpt", 0), ("next.ckpt", 1)):
        torch.save({"state_dict": {"weight": torch.full((9,), value)}}, name)
    earlier = read_checkpoint("last.ckpt")
    Path("next.ckpt").replace("last.ckpt")
    assert [each["state_dict"]["weight"].sum() for each in (earlier, read_checkpoint("last.ckpt"))] == [0, 9]


def test_on_windows_a_mapped_cache_is_completed_beside_itself(windows, monkeypatch):
    arguments = Path(), [photo("a.png").name, photo("b.png").name], View(Preprocessing(size=16)), Path("cache"), 10**6
    with monkeypatch.context() as passing:
        real = View.decode
        passing.setattr(View, "decode", lambda self, path: real(self, path.replace("b.png", "gone")))
        before = cache.scan(*arguments)
    after = cache.scan(*arguments)
    assert (list(before.errors), list(after.errors)) == ([1], [])
    assert before.files < after.files == cache.scan(*arguments).files


@pytest.mark.parametrize("content", [b"", b"hello", b"GIF89a", b"J", b"X\x02\0\0\0\xff\xff", b"PK\x03\x04 cut"])
def test_a_file_of_no_tensors_is_named_as_such(content):
    Path("file.pth").write_bytes(content)
    with pytest.raises(ValueError, match="not a checkpoint of plain tensors"):
        read_tensors("file.pth")


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="this torch refuses that format")
def test_weights_in_torchs_old_format_are_read():
    torch.save({"weight": torch.ones(2)}, "old.pth", _use_new_zipfile_serialization=False)
    assert read_tensors("old.pth")["weight"].tolist() == [1, 1]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="earlier releases read that format safely")
def test_weights_in_torchs_old_format_are_refused_with_the_remedy():
    torch.save({"weight": torch.ones(2)}, "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="save it again"):
        read_tensors("old.pth")
