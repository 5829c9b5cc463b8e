"""Int8 of trained weights on real photos: what it loses, and its speed beside GluonCV's float network."""

from benchmarks.harness import compare, create_contender
from benchmarks.photos import copy_flowers, get_data_directory
from senet_gluon import SenetError, export, load_data, train

# Each of our models, with its checkpoint and GluonCV's network of the same structure.
MODELS = {
    "resnet18": ("timm/resnet18.a1_in1k", "resnet18_v1b"),
    "resnet50": ("timm/resnet50.a1_in1k", "resnet50_v1b"),
    "se_resnet50": ("timm/resnet50.a1_in1k", "se_resnet50_v1"),
    "efficientnet_b0": ("timm/efficientnet_b0.ra_in1k", None),
}


def write_exports(model, data, directory):
    """Each export logs its own check: the accuracy on the photos that it didn't calibrate on."""
    for format in ("onnx", "symbol"):
        print(f"\n{directory.name} as {format}", flush=True)
        try:
            export(model, directory / format, format=format, int8=data)
        except SenetError as error:
            print(error, flush=True)


def export_on_imagenet(name, temporary_directory):
    photos = sorted(get_data_directory("imagenet").glob("n*.JPEG"))
    write_exports(
        MODELS[name][0],
        (photos, [path.name[:9] for path in photos]),
        temporary_directory / f"{name} on ImageNet",
    )


def fine_tune(name, data, temporary_directory):
    tuning = {"quick": True}
    if name == "se_resnet50":
        # Neutral gates would be too easy. Without validation, the run keeps its trained ones in any case.
        data, tuning = load_data(data / "train", holdout=0), {"epochs": 2}
    return train(
        data, model=name, weights=MODELS[name][0], size=224, out=temporary_directory / name, **tuning
    )[1]


def export_on_flowers(name, data, temporary_directory):
    write_exports(
        fine_tune(name, data, temporary_directory), data, temporary_directory / f"{name} on flowers"
    )


def time_exports(name, temporary_directory):
    shape, peer = (1, 3, 224, 224), MODELS[name][1]
    contenders = {
        "ours, float": create_contender(
            "inference.create_saved_model_runner", temporary_directory / name, shape
        )
    }
    for directory in sorted(temporary_directory.glob(f"{name} on */[a-z]*")):
        label = f"int8 {directory.name}, {directory.parent.name.split()[-1]}"
        contenders[label] = create_contender("inference.create_saved_model_runner", directory, shape)
    openvino, exported = {"runtime": "openvino"}, temporary_directory / f"{name} on flowers/onnx"
    contenders["ours, float on OpenVINO"] = create_contender(
        "inference.create_saved_model_runner", temporary_directory / name, shape, openvino
    )
    if exported.exists():
        contenders["int8 onnx on OpenVINO"] = create_contender(
            "inference.create_saved_model_runner", exported, shape, openvino
        )
    if peer:
        contenders["GluonCV, fused"] = create_contender(
            "inference.create_gluoncv_runner", f"gluoncv:{peer}", shape
        )
        contenders["GluonCV, stock int8"] = create_contender(
            "inference.create_gluoncv_int8_runner", f"gluoncv:{peer}", shape
        )
    compare(f"One image on {name}", contenders, rounds=5, seconds=0.2)


def main(temporary_directory, peers):
    data = copy_flowers(temporary_directory / "flowers", 100)
    for name in MODELS:
        if name != "se_resnet50":
            export_on_imagenet(name, temporary_directory)
        export_on_flowers(name, data, temporary_directory)
        time_exports(name, temporary_directory)
