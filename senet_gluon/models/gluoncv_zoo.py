"""GluonCV's image classifiers."""

from senet_gluon.errors import SenetError, get_error_summary
from senet_gluon.runtime import gluon, import_gluoncv

# The modules that hold them. Detectors and the like would download a backbone as they are built.
_FAMILIES = {
    "alexnet",
    "cifarresnet",
    "cifarresnext",
    "cifarwideresnet",
    "densenet",
    "dla",
    "googlenet",
    "hrnet",
    "inception",
    "mobilenet",
    "mobilenetv3",
    "nasnet",
    "pruned_resnet.resnetv1b_pruned",
    "residual_attentionnet",
    "resnest",
    "resnet",
    "resnetv1b",
    "resnext",
    "senet",
    "shufflenet",
    "squeezenet",
    "vgg",
    "xception",
    "yolo.darknet",
}


def list_classifier_names() -> list[str]:
    builders = import_gluoncv().model_zoo.model_zoo._models
    modules = {
        name: builder.__module__.removeprefix("gluoncv.model_zoo.") for name, builder in builders.items()
    }
    return [name for name, module in modules.items() if module in _FAMILIES]


def create_gluoncv_classifier(name: str, classes: int) -> gluon.HybridBlock:
    """An uninitialized network."""
    name, zoo = name.lower(), import_gluoncv().model_zoo
    if name not in zoo.get_model_list():
        raise SenetError(f"GluonCV has no model {name!r}. Its classifiers have names like resnet50_v1d.")
    if name not in list_classifier_names():
        raise SenetError(f"GluonCV's {name} is not an image classifier.")
    try:
        return zoo.get_model(name, classes=classes, pretrained=False)
    except TypeError as error:
        raise SenetError(
            f"GluonCV can't build {name} for {classes} classes: {get_error_summary(error)}."
        ) from error
