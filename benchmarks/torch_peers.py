"""The PyTorch contenders, which run in the peers' own environment."""


def create_network(layers):
    """SE-ResNet-18, -20 or -50, with the strides where GluonCV has them."""
    import torch
    from torch import nn

    def create_unit(inputs, outputs, kernel, stride=1, relu=True):
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return [conv, nn.BatchNorm2d(outputs), *([nn.ReLU(True)] if relu else [])]

    class Block(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            if layers == 50:
                body = create_unit(inputs, width // 4, 1, stride) + create_unit(width // 4, width // 4, 3)
                body += create_unit(width // 4, width, 1, relu=False)
            else:
                body = create_unit(inputs, width, 3, stride) + create_unit(width, width, 3, relu=False)
            self.body = nn.Sequential(*body)
            excite = [nn.Conv2d(width, width // 16, 1), nn.ReLU(True), nn.Conv2d(width // 16, width, 1)]
            self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *excite, nn.Sigmoid())
            self.shortcut = nn.Sequential(
                *(create_unit(inputs, width, 1, stride, False) if inputs != width else [])
            )

        def forward(self, x):
            y = self.body(x)
            return torch.relu_(y * self.gate(y) + self.shortcut(x))

    depths, first = {18: ((2, 2, 2, 2), 64), 20: ((3, 3, 3), 16), 50: ((3, 4, 6, 3), 256)}[layers]
    inputs = min(first, 64)
    parts = create_unit(3, 16, 3) if layers == 20 else [*create_unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(depths):
        for index in range(depth):
            parts.append(Block(inputs, first << stage, 2 if stage and not index else 1))
            inputs = first << stage
    head = nn.Linear(inputs, 10 if layers == 20 else 1000)
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def create_step(layers, shape, bfloat16=False, compiled=False):
    import torch

    net = create_network(layers).to(memory_format=torch.channels_last)
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    run = torch.compile(net) if compiled else net

    def work():
        net.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            y = run(x)
        y.sum().backward()

    return work


def export_network(layers, path):
    import torch

    example, axes = (torch.zeros(1, 3, 224, 224),), {"data": {0: "batch"}}
    torch.onnx.export(
        create_network(layers).eval(), example, path, input_names=["data"], dynamic_axes=axes, dynamo=False
    )
