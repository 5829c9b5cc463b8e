"""Loading JPEGs with ImageNet's augmentation, and memory as the data set grows."""

import sys
from collections import deque

from benchmarks.files import write_photos
from benchmarks.harness import compare, create_contender, get_peak_megabytes, time_command
from senet_gluon import Preprocessing, load_data
from senet_gluon.data.augmentation import Augmentation
from senet_gluon.data.loaders import DatasetBatchLoader
from senet_gluon.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from senet_gluon.data.samplers import Sampler
from senet_gluon.environment import get_thread_count

COUNT = 256


def create_our_loader(directory, size=224):
    preprocessing = Preprocessing(size, size, IMAGENET_MEAN, IMAGENET_STD)
    samples = load_data(directory, holdout=0).train
    sampler, augmentation = Sampler(len(samples), 32, 0), Augmentation(flip=True, min_crop_area=0.08)
    loader = DatasetBatchLoader(samples, preprocessing, sampler, augmentation)
    return lambda: deque(loader.iterate_batches(), 0)


def create_gluon_loader(directory, thread_pool):
    from senet_gluon.runtime import gluon

    vision = gluon.data.vision
    steps = [vision.transforms.RandomResizedCrop(224), vision.transforms.RandomFlipLeftRight()]
    steps += [vision.transforms.ToTensor(), vision.transforms.Normalize(0.45, 0.225)]
    dataset = vision.ImageFolderDataset(directory).transform_first(vision.transforms.Compose(steps))
    loader = gluon.data.DataLoader(
        dataset, 32, shuffle=True, num_workers=get_thread_count(), thread_pool=thread_pool
    )
    return lambda: [images.wait_to_read() for images, _ in loader]


def load_one_epoch(directory):
    create_our_loader(directory, 32)()
    print(get_peak_megabytes())


def main(temporary_directory, peers):
    for size in ((500, 375), (1411, 1058)):
        directory = write_photos(temporary_directory / str(size[0]), COUNT, size)
        contenders = {
            "ours": create_contender("loading.create_our_loader", directory),
            "Gluon's DataLoader, processes": create_contender(
                "loading.create_gluon_loader", directory, False
            ),
            "Gluon's DataLoader, threads": create_contender("loading.create_gluon_loader", directory, True),
        }
        compare(f"Loading {COUNT} JPEGs of {size}", contenders, rounds=3)
    print("\nChecking a directory of 40x40 JPEGs and loading one epoch")
    for count in (10_000, 100_000):
        directory = write_photos(temporary_directory / f"many{count}", count, (40, 40))
        seconds, peak = time_command(
            sys.executable, "-c", f"import benchmarks.loading as b; b.load_one_epoch('{directory}')"
        )
        print(f"  {count:,} files: {seconds:.1f} s, {peak.strip()} MB", flush=True)
