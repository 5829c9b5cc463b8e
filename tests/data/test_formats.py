"""Files as other programs save them give the same data set as clean ones, or a clear error."""

import csv
import gzip
import io
import json
import shutil
import struct
import tarfile
import zipfile

import imagecodecs
import numpy as np
import pandas
import pillow_heif
import pytest
import tifffile
from PIL import Image

from senet_gluon import SenetError, load_data
from senet_gluon.data import archives
from senet_gluon.data.decoding import decode
from senet_gluon.data.sources import read_splits
from senet_gluon.runtime import mx
from tests.helpers import create_small_classifier, get_photo_path, write_image_directory

CLASS_NAMES = ["café au lait", "hot dog", "NA", "1,000", "=sum", "it's", "a.b", "007"]
FILE_STEMS = ["photo 1", "ñandú", "a,b", "0007", "x.y", "(copy)", "#3", "O'Neil", "50%", "train"]


def describe(data):
    samples = data.source_splits["train"]
    return sorted(
        (pixels.tobytes(), data.labels[label]) for pixels, label in zip(samples.pixels(), samples.labels)
    )


@pytest.mark.parametrize("seed", range(3))
def test_every_form_gives_the_same_data_set(seed, tmp_path):
    random = np.random.default_rng(seed)
    names = random.choice(CLASS_NAMES, 3, replace=False).tolist()
    labels = [names[index % 3] for index in range(len(FILE_STEMS))]
    images = random.integers(256, size=(len(labels), 8, 8, 3), dtype=np.uint8)
    files = [f"{stem}.png" for stem in random.permutation(FILE_STEMS)]
    flat, nested = tmp_path / "flat", tmp_path / "nested"
    for file, label, pixels in zip(files, labels, images):
        for directory in (flat, nested / label):
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / file)
    frame = pandas.DataFrame({"file_name": files, "label": labels})
    frame.to_csv(flat / "utf8.csv", index=False)
    frame.to_csv(flat / "excel.csv", index=False, sep=";", encoding="cp1252", lineterminator="\r\n")
    frame.to_csv(flat / "utf16.tsv", index=False, sep="\t", encoding="utf-16", quoting=csv.QUOTE_ALL)
    frame.to_parquet(flat / "labels.parquet")
    frame.to_json(flat / "metadata.jsonl", orient="records", lines=True)
    with pandas.ExcelWriter(flat / "labels.xlsx") as writer:
        frame.to_excel(writer, index=False)
        for cell in writer.sheets["Sheet1"]["B"]:
            cell.data_type = "s"
    tasks = [
        {
            "data": {"image": file},
            "annotations": [{"result": [{"type": "choices", "value": {"choices": [label]}}]}],
        }
        for file, label in zip(files, labels)
    ]
    (flat / "label_studio.json").write_text(json.dumps(tasks))
    np.savez(tmp_path / "arrays.npz", images=images, labels=labels)
    roboflow = shutil.copytree(
        flat, tmp_path / "roboflow/train", ignore=lambda _, listed: set(listed) - set(files)
    )
    pandas.get_dummies(frame.set_index("file_name")["label"], dtype=int).to_csv(roboflow / "_classes.csv")
    sources = [
        nested,
        frame.assign(file_name=[flat / file for file in files]),
        ([flat / file for file in files], labels),
        (images, labels),
        tmp_path / "arrays.npz",
        roboflow.parent,
        *(path for path in flat.iterdir() if path.suffix != ".png"),
        *(shutil.make_archive(tmp_path / "packed", kind, tmp_path, "nested") for kind in ("zip", "gztar")),
    ]
    expected = sorted((pixels.tobytes(), label) for pixels, label in zip(images, labels))
    for source in sources:
        assert describe(load_data(source, holdout=0)) == expected, source


def write_table(directory, lines):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)):
        Image.fromarray(pixels).save(directory / f"{index}.png")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory / "labels.csv"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"1,000"', '"10,000"'], ["1,000", "10,000"]),
        (["Yes", "yes", "No", "no", "Yes", "No"], ["No", "Yes"]),
        (["cat", "dog", "nan", "#N/A", ""], ["cat", "dog"]),
        (["hot dog", "pizza"], ["hot dog", "pizza"]),
    ],
)
def test_class_names(cells, expected, tmp_path):
    lines = ["image,label,tags", *(f"{i}.png,{cells[i % len(cells)]},t{i % 2}" for i in range(60))]
    assert load_data(write_table(tmp_path, lines)).labels == expected


@pytest.mark.parametrize(
    ("create_row", "message"),
    [
        (lambda i: f"{i}.png,{20 + i * 0.37:.2f}", "continuous values.*--objective regression"),
        (lambda i: f"{i}.png,{chr(34) * (i == 9)}{'ab'[i % 2]}", "line 11: a quote isn't closed"),
        (lambda i: f"{'lost/8' if i == 9 else i}.png,{'ab'[i % 2]}", r"different labels.*8\.png"),
    ],
)
def test_a_doubtful_table_is_refused(create_row, message, tmp_path):
    (tmp_path / "lost").mkdir()
    with pytest.raises(SenetError, match=message):
        load_data(write_table(tmp_path, ["image,label", *map(create_row, range(60))]))


def test_a_path_label_list(tmp_path):
    table = write_table(tmp_path, [f"{i}.png {i % 3}" for i in range(60)]).rename(tmp_path / "list.txt")
    assert load_data(table, holdout=0).train.labels.tolist() == [0, 1, 2] * 20


def test_rows_marked_as_held_out_are_not_trained_on(tmp_path):
    rows = [f"{i}.png,{'ab'[i % 2]},{i >= 40}" for i in range(60)]
    data = load_data(write_table(tmp_path, ["image,label,is_valid", *rows]))
    assert (len(data.train), len(data.val)) == (40, 20)
    rows = [f"{i}.png,{'ab'[i % 2]},{'tset' if i == 5 else 'train' if i < 40 else 'test'}" for i in range(60)]
    with pytest.raises(SenetError, match=r"line 7.*tset"):
        load_data(write_table(tmp_path, ["image,label,split", *rows]))


def test_a_group_stays_in_one_split(tmp_path):
    table = write_table(
        tmp_path, ["image,label,patient", *(f"{i}.png,{'ab'[i % 2]},p{i // 4}" for i in range(60))]
    )
    data = load_data(table, group_column="patient", holdout=0.3)
    assert len(data.train) + len(data.val) == 60 and not set(data.train.groups) & set(data.val.groups)


def test_copies_stay_in_one_split_and_similar_scans_stay_apart(tmp_path, caplog):
    photo, random = Image.open(get_photo_path("astronaut.png")), np.random.default_rng(0)
    for index in range(16):
        directory = tmp_path / "photos" / "ab"[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        crop = photo.crop(
            (128 * (index % 4), 128 * (index // 4), 128 * (index % 4 + 1), 128 * (index // 4 + 1))
        )
        crop.save(directory / f"{index}.png")
        crop.save(directory / f"{index} recompressed.jpg", quality=70)
        crop.resize((96, 96)).save(directory / f"{index} resized.jpg", quality=90)
    clusters = load_data(tmp_path / "photos").source_splits["train"].clusters
    assert np.unique(clusters, return_counts=True)[1].tolist() == [3] * 16

    scans = np.full((40, 128, 128), 240, np.uint8)
    scans[:, ::16] = 0
    for index, scan in enumerate(scans):
        scan[16 * (index % 8) + 4 :][:6, 20 * (index // 8) + 4 :][:, :6] = 0  # one ticked box
    assert len(set(load_data((scans, np.arange(40) % 2)).source_splits["train"].clusters)) == 40

    noise = random.integers(256, size=(4, 8, 8), dtype=np.uint8)
    load_data((noise[[0, 1, 2, 3, 0]], [0, 1, 0, 1, 1]))
    assert "identical to an image with another label" in caplog.text


def test_white_on_transparent_stays_visible():
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[2:6, 2:6] = 255
    assert np.ptp(np.asarray(decode(Image.fromarray(pixels), "").image)) == 255


def encode_tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, photometric="rgb", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.png_encode,
        lambda pixels: imagecodecs.jpeg2k_encode(pixels, reversible=True),
        lambda pixels: encode_tiff(pixels, compression="lzw", byteorder=">"),
        lambda pixels: encode_tiff(pixels.transpose(2, 0, 1), planarconfig="separate"),
        lambda pixels: b"P6 16 16 65535\n" + pixels.astype(">u2").tobytes(),
    ],
)
def test_the_low_byte_is_kept(encode):
    pixels = np.random.default_rng(0).integers(4096, size=(16, 16, 3), dtype=np.uint16)
    assert np.array_equal(decode(bytes(encode(pixels)), "").image, pixels)


@pytest.mark.parametrize("format", ["HEIF", "AVIF", "JPEG2000"])
def test_newer_formats(format):
    photo, file = Image.open(get_photo_path("chelsea.png")).resize((96, 64)), io.BytesIO()
    pillow_heif.from_pillow(photo).save(file, quality=90) if format == "HEIF" else photo.save(file, format)
    assert abs(np.asarray(decode(file.getvalue(), "").image, int) - photo).mean() < 5
    file.seek(0)
    model = create_small_classifier()
    assert model.predict(file).label == model.predict(photo).label


def test_a_class_in_an_unknown_format_is_named(tmp_path):
    directory = write_image_directory(tmp_path) / "scans"
    directory.mkdir()
    (directory / "1.dcm").write_bytes(bytes(128) + b"DICM" + bytes(99))
    with pytest.raises(SenetError, match="DICOM"):
        load_data(tmp_path)


def test_emnist_is_upright(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, 28, 28), dtype=np.uint8)
    (tmp_path / "emnist-digits-train-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">4i", 2051, 4, 28, 28) + images.transpose(0, 2, 1).tobytes())
    )
    (tmp_path / "emnist-digits-train-labels-idx1-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">2i", 2049, 4) + bytes([0, 1, 0, 1]))
    )
    assert np.array_equal(read_splits(tmp_path)["train"].pixels()[..., 0], images)


def test_multi_hot_records(tmp_path):
    labels, writer = [[1, 0, 1], [0, 1, 0], [1, 1, 0]], mx.recordio.MXRecordIO(str(tmp_path / "a.rec"), "w")
    for index, row in enumerate(labels):
        content = bytes(imagecodecs.png_encode(np.full((8, 8), 99 * index, np.uint8)))
        writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, row, index, 0), content))
    writer.close()
    assert load_data(tmp_path / "a.rec", holdout=0).train.labels.tolist() == labels


def test_an_archive_is_confined_and_limited(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "escape.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../escaped.png"))
    with pytest.raises(SenetError, match=r"escaped\.png"):
        load_data(tmp_path / "escape.tar.gz")
    with zipfile.ZipFile(tmp_path / "large.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/1.png", bytes(10**6))
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 10**5)
    with pytest.raises(SenetError, match="limit"):
        load_data(tmp_path / "large.zip")


def test_neither_a_split_nor_a_flag_is_taken_for_the_label(tmp_path):
    with pytest.raises(SenetError, match="no column of labels"):
        load_data(
            write_table(tmp_path, ["image,split", *(f"{i}.png,{['train', 'val'][i % 2]}" for i in range(60))])
        )
    table = write_table(
        tmp_path, ["image,age,sex", *(f"{i}.png,{20 + i / 3:.1f},{i % 2}" for i in range(60))]
    )
    with pytest.raises(SenetError, match="age, sex"):
        load_data(table, objective="regression")
