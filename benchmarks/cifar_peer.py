"""A conventional PyTorch script: DataLoader, autocast and one-cycle SGD. Arguments: DATA EPOCHS."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import models, transforms


class Cifar(torch.utils.data.Dataset):
    def __init__(self, path, steps):
        rows = np.fromfile(path, np.uint8).reshape(-1, 3074)
        self.images, self.labels = rows[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy(), rows[:, 1]
        normalize = transforms.Normalize((0.507, 0.487, 0.441), (0.267, 0.256, 0.276))
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), normalize])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def main(data, epochs):
    torch.backends.cudnn.benchmark = True
    options = {"num_workers": len(os.sched_getaffinity(0)), "pin_memory": True}
    augmentation = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()]
    train = torch.utils.data.DataLoader(
        Cifar(data / "train.bin", augmentation), 256, True, drop_last=True, persistent_workers=True, **options
    )
    net = models.resnet18(num_classes=100)
    net.conv1, net.maxpool = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False), torch.nn.Identity()
    net = net.cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), 0.2, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.2, epochs * len(train), anneal_strategy="linear"
    )

    def compute_logits(images):
        with torch.autocast("cuda", torch.bfloat16):
            return net(images.to("cuda", non_blocking=True, memory_format=torch.channels_last)).float()

    for images, labels in (batch for _ in range(epochs) for batch in train):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            compute_logits(images), labels.cuda(non_blocking=True), label_smoothing=0.1
        ).backward()
        optimizer.step()
        schedule.step()
    net.eval()
    test = torch.utils.data.DataLoader(Cifar(data / "test.bin", []), 500, **options)
    with torch.inference_mode():
        correct = torch.cat([compute_logits(images).argmax(1).cpu() == labels for images, labels in test])
    print(f"Accuracy: {correct.float().mean():.2%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
