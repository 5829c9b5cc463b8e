import gzip
import hashlib
import io
import shutil
import struct
import tarfile
import unicodedata

import numpy as np
import pytest
from PIL import Image

from senet_gluon import SenetError, load_data
from senet_gluon.data import downloads
from senet_gluon.data.hashing import hash_image
from senet_gluon.data.recordio import RecordFile
from senet_gluon.data.sources import SAMPLE
from senet_gluon.runtime import mx
from tests.helpers import create_color_dataset, write_image_directory


def assert_colours_match_labels(samples):
    for index, label in enumerate(samples.labels):
        assert f"{samples.class_names[label]}/" in samples.get_name(index)


def test_the_sample_is_fashion_mnist():
    data = load_data()
    assert (len(data.train), len(data.val), data.labels[9]) == (6000, 1000, "Ankle boot")
    assert data.train.labels[:5].tolist() == [9, 0, 0, 3, 0]
    assert data.val.labels[:5].tolist() == [9, 2, 1, 1, 6]


def test_system_files_shifts_no_label(tmp_path):
    write_image_directory(tmp_path / "train")
    write_image_directory(tmp_path / "Valid", 6)
    shutil.rmtree(tmp_path / "Valid/blue")
    for directory in ("train/.ipynb_checkpoints", "train/__MACOSX/red", "__MACOSX/train/red"):
        write_image_directory(tmp_path / directory, 1)
    (tmp_path / "train/aaa empty").mkdir()
    for name in ("train/red/._0.png", "train/red/Thumbs.db", "train/red/notes.txt", "README"):
        (tmp_path / name).write_bytes(b"not an image")
    (tmp_path / "train/red/loop").symlink_to(tmp_path / "train/red")
    (tmp_path / "train/red/2.png").rename(tmp_path / "train/red/фото 猫.JPG")
    (tmp_path / "train/red/5.png").rename(tmp_path / "train/red/no extension")
    data = load_data(tmp_path)
    assert (data.labels, len(data.train), data.val.labels.tolist()) == (
        ["blue", "green", "red"],
        18,
        [1, 1, 2, 2],
    )
    assert_colours_match_labels(data.train)
    assert_colours_match_labels(data.val)


def test_names_match_across_unicode_forms_and_unknown_ones_are_refused(tmp_path):
    for part, form in (("train", "NFC"), ("test", "NFD")):
        (write_image_directory(tmp_path / part) / "red").rename(
            tmp_path / part / unicodedata.normalize(form, "rosé")
        )
    assert load_data(tmp_path).labels[2] == "rosé"
    (tmp_path / "test/blue").rename(tmp_path / "test/azure")
    with pytest.raises(SenetError, match="azure"):
        load_data(tmp_path)


def test_a_class_of_trains_is_not_a_part(tmp_path):
    (write_image_directory(tmp_path) / "red").rename(tmp_path / "train")
    assert load_data(tmp_path).labels == ["blue", "green", "train"]


def test_an_images_split_follows_from_its_content(tmp_path):
    def held_out(**options):
        val = load_data(tmp_path, **options).val
        return {np.asarray(Image.open(val.get_source(index))).tobytes() for index in range(len(val))}

    files = sorted(write_image_directory(tmp_path, 300).glob("*/*.png"))
    before, old = held_out(), {np.asarray(Image.open(file)).tobytes() for file in files}
    assert 15 < len(before) < 45 and held_out(seed=1) != before
    for number, file in enumerate(files):
        Image.open(file).save(file.with_name(f"copy {number}.bmp"))
        file.rename(file.with_name(f"renamed {1000 - number}.png"))
    write_image_directory(tmp_path, 30, seed=1)
    assert held_out() & old == before
    data = load_data(tmp_path)
    assert len(data.train) + len(data.val) == 630 and not set(data.train.ids) & set(data.val.ids)


def test_holdout_has_one_sample_per_class_in_each_split(tmp_path):
    data = load_data(write_image_directory(tmp_path, 5))
    assert (data.train.labels.tolist(), data.val.labels.tolist()) == ([0, 1, 2], [0, 1])


def test_a_jpeg_is_known_through_changed_metadata(tmp_path):
    plain = (write_image_directory(tmp_path, 1, suffix="jpg") / "blue/0.jpg").read_bytes()
    tagged = plain[:2] + b"\xff\xfe\x00\x06cats" + plain[2:]
    assert hash_image(plain, "")[0] == hash_image(tagged, "")[0] != hash_image(plain[:-9] + bytes(9), "")[0]


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("TrainSet", "val2017")],
)
def test_splits_under_other_names(train, test, tmp_path, caplog):
    write_image_directory(tmp_path / train)
    write_image_directory(tmp_path / test, 6, seed=1)
    data = load_data(tmp_path)
    assert (data.labels, len(data.train), len(data.val)) == (["blue", "green", "red"], 18, 6)
    assert "Classes: blue (6), green (6), red (6)" in caplog.text


def test_flat_splits_point_to_their_table(tmp_path):
    for part, color in (("train", "red"), ("test", "blue")):
        (write_image_directory(tmp_path / "all") / color).rename(tmp_path / part)
    shutil.rmtree(tmp_path / "all")
    (tmp_path / "labels.csv").touch()
    with pytest.raises(SenetError, match=r"look like splits.*labels\.csv"):
        load_data(tmp_path)


def test_an_unlabelled_split_and_links_back_are_left_out_and_logged(tmp_path, caplog):
    write_image_directory(tmp_path / "data/train")
    write_image_directory(tmp_path / "data/val", 6, seed=1)
    (write_image_directory(tmp_path / "data/test", 1) / "blue").rename(tmp_path / "data/test/images")
    for name, target in (("up", ".."), ("far up", "../../.."), ("aside", "../blue")):
        (tmp_path / "data/train/red" / name).symlink_to(target)
    data = load_data(tmp_path / "data")
    assert (np.bincount(data.train.labels).tolist(), len(data.test)) == ([6, 6, 6], 6)
    assert "'images', is no class" in caplog.text and "far up" in caplog.text


def test_cifars_pickles_point_to_the_binary_version(tmp_path):
    (tmp_path / "cifar-10-batches-py").mkdir()
    with pytest.raises(SenetError, match="binary version"):
        load_data(tmp_path)


def test_all_bad_files_are_named_at_once_or_skipped_and_counted(tmp_path):
    write_image_directory(tmp_path / "train", size=40, suffix="jpg")
    write_image_directory(tmp_path / "val")
    cut = tmp_path / "train/red/2.jpg"
    cut.write_bytes(cut.read_bytes()[:-100])
    (tmp_path / "val/blue/empty.png").touch()
    (tmp_path / "val/blue/gone.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(SenetError, match=r"(?s)3 of the images.*2\.jpg.*empty\.png.*gone\.png"):
        load_data(tmp_path)
    data = load_data(tmp_path, skip_bad=True)
    assert (data.skipped, len(data.train), len(data.val)) == (3, 17, 18)


def write_records(path, payloads, labels):
    writer = mx.recordio.MXRecordIO(str(path), "w")
    for index, (payload, label) in enumerate(zip(payloads, labels)):
        writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, label, index, 0), payload))
    writer.close()
    return path


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def test_recordio_as_mxnet_writes_it(tmp_path):
    images, labels = create_color_dataset(9)
    write_records(tmp_path / "pets_train.rec", map(png, images), labels.tolist())
    write_records(tmp_path / "pets_val.rec", map(png, images[:3]), [[0.0], [1.0], [2.0]])
    data = load_data(tmp_path)
    assert (data.train.labels == labels).all() and data.val.labels.tolist() == [0, 1, 2]
    assert data.train.get_source(4) == png(images[4])
    awkward = b"abcd" + struct.pack("<I", 0xCED7230A) * 2 + b"efg"
    assert RecordFile(write_records(tmp_path / "magic.rec", [awkward, b"next one"], [0, 1]))[0] == awkward


@pytest.mark.parametrize(
    ("label", "cut", "message"),
    [(0, 30, "truncated or corrupt"), (-1, 0, "label -1"), (0.5, 0, "label 0.5"), ([1, 2], 0, "2 labels")],
)
def test_bad_records(label, cut, message, tmp_path):
    path = write_records(tmp_path / "x.rec", map(png, create_color_dataset(2)[0]), [1, label])
    path.write_bytes(path.read_bytes()[: -cut or None])
    with pytest.raises(SenetError, match=message):
        load_data(path)


def test_idx_unpacked_renamed_and_truncated(tmp_path):
    for file in SAMPLE.glob("*.gz"):
        (tmp_path / file.stem.replace("-idx", ".idx")).write_bytes(gzip.decompress(file.read_bytes()))
    assert (load_data(tmp_path).train.store == load_data().train.store).all()
    cut = tmp_path / "t10k-images.idx3-ubyte"
    cut.write_bytes(cut.read_bytes()[:-1])
    with pytest.raises(SenetError, match=r"t10k-images.*truncated"):
        load_data(tmp_path)


@pytest.fixture
def mirror(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("SENET_GLUON_MIRROR", server[1])
    return server[0]


def test_a_download_is_checked_and_cached(mirror, monkeypatch):
    with pytest.raises(SenetError, match=r"Can't download.*404"):
        load_data("fashion-mnist")
    files = [shutil.copy(file, mirror) for file in SAMPLE.glob("*.gz")]
    with pytest.raises(SenetError, match="checksum"):
        load_data("fashion-mnist")
    sums = {f.name: hashlib.sha256(gzip.decompress(f.read_bytes())).hexdigest() for f in SAMPLE.glob("*.gz")}
    monkeypatch.setitem(downloads.DATA_SETS, "fashion-mnist", ("unused", sums))
    assert len(load_data("fashion-mnist").train) == 6000
    for file in files:
        (mirror / file).unlink()
    assert len(load_data("fashion-mnist").train) == 6000


def test_the_real_files_pass_the_published_checksums(mirror):
    try:
        shutil.copytree("/usr/share/datasets/fashion-mnist", mirror, dirs_exist_ok=True)
    except FileNotFoundError:
        pytest.skip("needs Debian's dataset-fashion-mnist")
    data = load_data("fashion-mnist")
    assert (len(data.train), len(data.test), data.labels[0]) == (60_000, 10_000, "T-shirt/top")


@pytest.mark.parametrize(
    ("name", "files", "coarse"),
    [
        ("cifar10", ["data_batch_1.bin", "test_batch.bin", "batches.meta.txt"], b""),
        ("cifar100", ["train.bin", "test.bin", "fine_label_names.txt"], b"\x07"),
    ],
)
def test_cifar_by_name(name, files, coarse, mirror, monkeypatch):
    images, labels = create_color_dataset(6, 32)
    rows = b"".join(coarse + bytes([y]) + x.transpose(2, 0, 1).tobytes() for x, y in zip(images, labels))
    (archive,) = downloads.DATA_SETS[name][1]
    with tarfile.open(mirror / archive, "w:gz") as tar:
        for file, content in zip(files, [rows, rows, b"blue\r\ngreen\r\nred\r\n\r\n"]):
            member = tarfile.TarInfo(f"folder/{file}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    checksum = hashlib.sha256((mirror / archive).read_bytes()).hexdigest()
    monkeypatch.setitem(downloads.DATA_SETS, name, ("unused", {archive: checksum}))
    data = load_data(name)
    assert data.labels == ["blue", "green", "red"]
    assert (data.test.store == images).all() and (data.train.labels == labels).all()
