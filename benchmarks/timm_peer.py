"""timm's EfficientNet-B0, in the peers' environment: DATA RATE BFLOAT16. Rate 0 freezes it."""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression

from tests.fixtures.make_timm_logits import import_timm


def read_images(directory, classes):
    """Photos at the checkpoint's 224 pixels, and small images at 128, as ours are."""
    files = sorted(directory.glob("*/*"))
    side = 224 if Image.open(files[0]).width > 64 else 128
    images = [ImageOps.fit(Image.open(file).convert("RGB"), (side, side)) for file in files]
    return torch.from_numpy(np.stack(images)), torch.tensor(
        [classes.index(file.parent.name) for file in files]
    )


def main(data, rate, bfloat16):
    torch.manual_seed(0)
    classes = sorted(path.name for path in (data / "train").iterdir())
    (images, labels), (test, truth) = (
        read_images(data / "train", classes),
        read_images(data / "test", classes),
    )
    net = import_timm().create_model(
        "efficientnet_b0.ra_in1k", pretrained=True, num_classes=len(classes) * (rate > 0)
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bfloat16 = bfloat16 or device == "cuda"
    net, images, labels, test = (
        net.to(device, memory_format=torch.channels_last),
        images.to(device),
        labels.to(device),
        test.to(device),
    )
    mean, std = (
        torch.tensor([123.7, 116.3, 103.5], device=device),
        torch.tensor([58.4, 57.1, 57.4], device=device),
    )

    def run(pixels):
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            return net(((pixels - mean) / std).permute(0, 3, 1, 2)).float()

    def run_all(pixels):
        net.eval()
        with torch.inference_mode():
            return torch.cat([run(batch) for batch in pixels.split(8 if device == "cpu" else 100)]).cpu()

    if rate:
        # timm draws a head for few classes so large that three epochs don't undo it.
        torch.nn.init.zeros_(net.classifier.weight)
        batches = [batch for _ in range(3) for batch in torch.randperm(len(images)).split(32)]
        optimizer = torch.optim.AdamW(net.parameters(), rate)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, len(batches), pct_start=0.1)
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            pixels = images[batch].flip(2) if step % 2 else images[batch]
            torch.nn.functional.cross_entropy(run(pixels), labels[batch], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
        answers = run_all(test).argmax(1).numpy()
    else:
        answers = LogisticRegression(max_iter=200).fit(run_all(images), labels.cpu()).predict(run_all(test))
    print(f"Accuracy: {(answers == truth.numpy()).mean():.2%}")


main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3] == "1")
