"""An ONNX or int8 export, which can be run but not changed."""

from dataclasses import dataclass

import numpy as np

from senet_gluon.backends.runners import InferenceConfig, Runner
from senet_gluon.data.preprocessing import Preprocessing


@dataclass(frozen=True)
class InferenceOnlyModel:
    """`run` takes pixels, since an export has its normalization inside."""

    run: Runner
    preprocessing: Preprocessing
    output_indices: tuple[int, ...] = (0,)  # of the logits and, if the export has it, the OOD score

    def get_version(self) -> None:
        return None

    def compile(self, target: InferenceConfig) -> Runner:
        def run(inputs: np.ndarray) -> list[np.ndarray]:
            outputs = self.run(self.preprocessing.denormalize(inputs))
            logits, *scores = (outputs[index] for index in self.output_indices)
            return [logits, *(1 - score for score in scores)]

        return run
