import numpy as np
import pytest

from senet_gluon import Preprocessing, load_data
from senet_gluon.data.augmentation import Augmentation, AugmentationParameters
from senet_gluon.data.in_memory import from_arrays
from senet_gluon.data.loaders import DatasetBatchLoader, Shard
from senet_gluon.data.samplers import Sampler
from tests.helpers import create_color_dataset, write_image_directory

RAW = Preprocessing(12, 12, (0, 0, 0), (1, 1, 1))
EVERYTHING = Augmentation(flip=True, shift=2, erase=3, min_crop_area=0.3, mixup=0.4)


def create_loader(samples, batch_size, augmentation, seed=0, *arguments, **options):
    sampler = Sampler(len(samples), batch_size, seed)
    return DatasetBatchLoader(samples, RAW, sampler, augmentation, seed, *arguments, **options)


def concatenate_inputs(loader, epoch=0, start=0):
    return np.concatenate([batch.inputs for batch in loader.iterate_batches(epoch, start)])


def test_shards_partition_every_batch_and_each_image_comes_once():
    for count, batch_size, ranks in np.random.default_rng(0).integers(1, (40, 12, 6), (25, 3)).tolist():
        samples = from_arrays(create_color_dataset(count)[0], np.arange(count))
        loaders = [
            create_loader(samples, batch_size, EVERYTHING, 1, Shard(r, ranks), 0) for r in range(ranks)
        ]
        whole = list(create_loader(samples, batch_size, EVERYTHING, 1).iterate_batches())
        assert sorted(np.concatenate([batch.labels for batch in whole])) == list(range(count))
        assert len(whole) == loaders[0].sampler.batch_count
        for batch, *shards in zip(whole, *(loader.iterate_batches() for loader in loaders), strict=True):
            assert max(len(s.labels) for s in shards) - min(len(s.labels) for s in shards) <= 1
            for field in ("inputs", "labels", "mixup_labels"):
                assert (np.concatenate([getattr(s, field) for s in shards]) == getattr(batch, field)).all()


def test_only_the_seed_and_epoch_change_the_batches(tmp_path):
    samples = load_data(write_image_directory(tmp_path, size=70, suffix="jpg"), holdout=0).train

    def loader(seed=0, workers=0):
        return create_loader(samples, 6, EVERYTHING, seed, workers=workers)

    expected = concatenate_inputs(loader())
    assert (concatenate_inputs(loader(workers=1)) == expected).all() and (
        concatenate_inputs(loader(workers=3)) == expected
    ).all()
    assert (concatenate_inputs(loader(), start=2) == expected[12:]).all()
    assert (concatenate_inputs(loader(seed=1)) != expected).any() and (
        concatenate_inputs(loader(), epoch=1) != expected
    ).any()


@pytest.mark.parametrize("flip", [False, True])
def test_each_image_is_flipped_in_alternate_epochs_or_never(flip):
    images, _ = create_color_dataset(20)
    draws = [AugmentationParameters(Augmentation(flip=flip), 20, 0, epoch) for epoch in (0, 1)]
    first, second = (epoch.apply(images.copy(), np.arange(20)) for epoch in draws)
    assert (first == (second[:, :, ::-1] if flip else second)).all()
    assert (first == images).all() != flip


def test_shifts_move_the_picture_within_reach():
    images = np.zeros((200, 9, 9, 1), np.uint8)
    images[:, 4, 4] = 255
    moved = AugmentationParameters(Augmentation(shift=1), 200, 0, 0).apply(images, np.arange(200))
    _, rows, columns, _ = np.nonzero(moved)
    assert len(rows) == 200 and set(zip(rows, columns)) == {(r, c) for r in (3, 4, 5) for c in (3, 4, 5)}


def test_crops_lie_inside_the_image_with_the_usual_aspect():
    draws = AugmentationParameters(Augmentation(min_crop_area=0.08), 1, 0, 0)
    for index, (width, height) in enumerate(np.random.default_rng(0).integers(1, 3000, (300, 2)).tolist()):
        left, top, right, bottom = draws.draw_crop_box(index, (width, height))
        assert 0 <= left < right <= width + 1e-6 and 0 <= top < bottom <= height + 1e-6
        assert 0.7499 <= (right - left) / (bottom - top) <= 1.3334


def test_mixup_mixes_images_as_it_mixes_labels():
    labels = np.arange(8)
    samples = from_arrays(
        np.broadcast_to((30 * labels).astype(np.uint8)[:, None, None, None], (8, 12, 12, 3)), labels
    )
    (batch,) = create_loader(samples, 8, Augmentation(mixup=2)).iterate_batches()
    mixed = batch.mixup_lambda * batch.labels + (1 - batch.mixup_lambda) * batch.mixup_labels
    assert 0 < batch.mixup_lambda < 1 and batch.inputs[:, 0, 0, 0] == pytest.approx(30 * mixed)
