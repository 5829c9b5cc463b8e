import numpy as np
import pandas
import pytest
from PIL import Image

from senet_gluon import SenetError, load_data
from tests.helpers import create_color_dataset

NAMES = ["cat", "NA", "hot dog"]
ROWS = [(f"{index:04}", NAMES[index % 3]) for index in range(9)]
CLEAN = "image,label\n" + "".join(f"{name}.png,{label}\n" for name, label in ROWS)
EXPECTED = {f"{name}.png": {label} for name, label in ROWS}


@pytest.fixture
def directory(tmp_path):
    for part, seed in (("train", 0), ("test", 1)):  # a competition's ids often start again in each split
        (tmp_path / part).mkdir()
        for index, pixels in enumerate(create_color_dataset(9, seed=seed)[0]):
            Image.fromarray(pixels).save(tmp_path / part / f"{index:04}.png")
    return tmp_path


def contents(data, part="train"):
    samples = getattr(data, part)
    targets = samples.objective.create_targets(samples.labels, len(data.labels))
    return {
        samples.get_name(index).rpartition(f"{part}/")[2]: {data.labels[n] for n in np.flatnonzero(row)}
        for index, row in enumerate(targets)
    }


def read(directory, text, name="labels.csv", **options):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_data(directory / name, holdout=0, **options)


FORMS = {
    "clean": CLEAN,
    "semicolons, a BOM and CRLF": "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "titles and empty rows": "Labeled photos,\n,\n\n" + CLEAN.replace("cat\n", "cat\n,\n"),
    "no header": CLEAN.partition("\n")[2],
    "other case": CLEAN.replace("image,label", "IMAGE,Label")
    .replace(".png", ".PNG")
    .replace("3.PNG,cat", "3.png,Cat"),
    "ids alone": CLEAN.replace(".png", ""),
    "ids without their zeros": CLEAN.replace(".png", "").replace("000", ""),
    "another machine's paths": CLEAN.replace("\n0", "\nC:\\data\\train\\0"),
    "spaces and quotes": CLEAN.replace(",", ' , "').replace("\n", '"\n'),
    "an index and another column": ",id,note,label\n"
    + "".join(f"{8 - i},{name},{i % 2},{label}\n" for i, (name, label) in enumerate(ROWS)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_spreadsheets_file_gives_the_clean_result(form, directory):
    data = read(directory, FORMS[form])
    assert (data.labels, contents(data)) == (sorted(NAMES), EXPECTED)


def test_frames_pairs_and_lists(directory, monkeypatch):
    monkeypatch.chdir(directory)
    paths, labels = [directory / "train" / name for name in EXPECTED], [label for _, label in ROWS]
    frame = pandas.DataFrame({"file": [f"train/{name}" for name in EXPECTED], "species": labels})
    for source in (frame, frame.set_index("file"), (paths, labels), (frame.file, frame.species)):
        assert contents(load_data(source, holdout=0)) == EXPECTED
    text = "".join(f"{index}\t{index * 5 % 11}.000000\ttrain/{name}\n" for index, name in enumerate(EXPECTED))
    data = read(directory, text, "x.lst")
    assert data.labels == ["0", "2", "3", "4", "5", "7", "8", "9", "10"] and contents(data)["0002.png"] == {
        "10"
    }
    assert load_data((paths, np.arange(9) % 2), holdout=0).labels == ["0", "1"]


def test_a_column_names_the_split_and_rows_without_labels_are_left_out(directory, caplog):
    text = (
        "id,split,kind\n"
        + "".join(f"{name},train,{label}\n" for name, label in ROWS)
        + "0,test,cat\n1,test,\n"
    )
    data = read(directory, text)
    assert (contents(data), contents(data, "test")) == (EXPECTED, {"0000.png": {"cat"}})
    assert "no label, at lines 12" in caplog.text


SETS = [{"cat"}, {"cat", "dog"}, {"dog", "owl"}, {"owl"}, set()]


@pytest.mark.parametrize(
    "lines",
    [
        *(["id,tags", *(f'{i},"{mark.join(s)}"' for i, s in enumerate(SETS))] for mark in (";", "|")),
        ["id,tags", *(f'{i},"{sorted(s)}"' for i, s in enumerate(SETS))],
        [
            "id,cat,dog,owl",
            *(f"{i},{int('cat' in s)},{'dog' in s},{int('owl' in s)}" for i, s in enumerate(SETS)),
        ],
    ],
)
def test_several_labels_an_image(lines, directory):
    data = read(directory, "\n".join(lines))
    assert data.objective.name == "multi_label" and list(contents(data).values()) == SETS


def test_one_hot_columns_are_one_label(directory):
    assert read(directory, "id,cat,dog\n0,1,0\n1,0,1\n2,1,0").train.labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("text", "message", "option"),
    [
        ("id,breed,colour\n0,a,x\n1,a,y\n2,b,y", "breed, colour.*--label-column", {"label_column": "Breed"}),
        ("left,right,label\n0,1,a\n2,3,b", "left, right.*--image-column", {"image_column": "2"}),
        (
            "id,label\n0,red car\n1,red bus\n2,tan car\n3,tan bus",
            "one label or several",
            {"label_separator": "none"},
        ),
        ("id,label\n0,a\n0,b\n1,a\n2,b", "different labels.*0000", {"label_separator": ";"}),
        (CLEAN + "lost.png,cat\ngone,cat", r"(?s)2 of the images.*lost\.png.*gone", {"skip_bad": True}),
        (CLEAN.replace("label\n", "label\nlost.png,cat\n"), r"lost\.png", {"skip_bad": True}),
        ("id,label\n0,cat dog\n1,cat\n2,dog\n3,cat", "one label or several", {"label_separator": " "}),
        ('id,label\n0,"cat, dog"\n1,cat\n2,dog\n3,cat', "one label or several", {"label_separator": ","}),
        ("id,label\nx,a\ny,b", "No column.*--images", None),
    ],
)
def test_what_is_ambiguous_is_asked_for(text, message, option, directory):
    with pytest.raises(SenetError, match=message):
        read(directory, text)
    assert option is None or len(read(directory, text, **option).labels) > 1
