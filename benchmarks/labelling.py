"""From a JPEG to its label with trained weights, through each library's own calls."""

import os

from benchmarks.harness import compare, create_contender

CHECKPOINTS = {"efficientnet_b0.ra_in1k": None, "resnet50.a1_in1k": "resnet50_v1b"}


def create_our_predictor(checkpoint, photo, options):
    from senet_gluon import load

    model = load(f"timm/{checkpoint}", **options)
    return lambda: model.predict(photo).label


def create_gluoncv_predictor(name, photo):
    """With random weights, which take the same time in float."""
    from benchmarks.inference import compile_gluoncv_network
    from senet_gluon.runtime import import_gluoncv, mx

    run = compile_gluoncv_network(f"gluoncv:{name}", (1, 3, 224, 224))
    transform = import_gluoncv().data.transforms.presets.imagenet.transform_eval
    return lambda: run(transform(mx.image.imread(photo)).asnumpy())[0].argmax()


def create_timm_predictor(checkpoint, photo, bfloat16, compiled):
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    import numpy as np
    import torch
    from PIL import Image, ImageOps

    from tests.fixtures.make_timm_logits import import_timm

    net = import_timm().create_model(checkpoint, pretrained=True).eval().to(memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(net.pretrained_cfg[key]) for key in ("mean", "std"))
    run = torch.compile(net) if compiled else net

    def work():
        image = ImageOps.fit(Image.open(photo).convert("RGB"), (224, 224), bleed=0.05)
        pixels = (torch.from_numpy(np.array(image))[None] - mean) / std
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return run(pixels.permute(0, 3, 1, 2)).argmax()

    return work


def main(temporary_directory, peers):
    # The peers' environment imports this file too, and lacks our package.
    from benchmarks.inference import OTHER_RUNTIMES
    from benchmarks.photos import get_data_directory
    from senet_gluon.environment.cpu_features import has_native_bfloat16

    photo, bfloat16 = min(get_data_directory("flower_photos").glob("roses/*.jpg")), has_native_bfloat16()
    for checkpoint, same_in_gluoncv in CHECKPOINTS.items():
        contenders = {
            f"ours, {label}": create_contender("labelling.create_our_predictor", checkpoint, photo, options)
            for label, options in ({"by default": {}} | OTHER_RUNTIMES).items()
        }
        for label, compiled in (("timm", False), ("timm, compiled", True)):
            arguments = (checkpoint, photo, bfloat16, compiled)
            contenders[label] = create_contender("labelling.create_timm_predictor", *arguments, python=peers)
        if same_in_gluoncv:
            contenders["GluonCV, fused"] = create_contender(
                "labelling.create_gluoncv_predictor", same_in_gluoncv, photo
            )
        compare(f"One photo to its label with {checkpoint}", contenders, rounds=5, seconds=0.3)
