"""1,000 flowers with 50 labels swapped and 20 copies: `audit_data` beside cleanlab, and beside `--quick`."""

import time

import numpy as np
from PIL import Image

import senet_gluon as sg
from benchmarks.unknown_inputs import list_photos


def main(temporary_directory, peers):
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    paths, random = list_photos("flower_photos")[-1000:], np.random.default_rng(0)
    names, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    labels[:50] = (labels[:50] + random.integers(1, 5, 50)) % 5
    copies = [temporary_directory / f"{index}.jpg" for index in range(20)]
    for path, copy in zip(paths[50:], copies):
        with Image.open(path) as image:
            image.resize(
                [round(side * scale) for scale in [random.uniform(0.4, 1)] for side in image.size]
            ).save(copy, quality=int(random.integers(50, 95)))
    data = (paths + copies, names[np.concatenate([labels, labels[50:70]])].tolist())
    start = time.perf_counter()
    audit = sg.audit_data(data, out=temporary_directory / "audit", pretrained=True)
    middle = time.perf_counter()
    model, _ = sg.train(data, pretrained=True, quick=True, out=temporary_directory / "run")
    print(f"audit {middle - start:.1f} s, --quick {time.perf_counter() - middle:.1f} s")
    found = {issue.path for issue in audit.label_issues[:75]} & {*map(str, paths[:50])}
    grouped = {path for group in audit.duplicate_groups for path in group}
    print(f"Ours: {len(found)} of 50 in the top 75; {len(grouped & {*map(str, copies)})} of 20 copies")
    features = model.embed(paths)[:, :1280]
    for strength in (0.01, 0.1, 1):
        probabilities = cross_val_predict(
            LogisticRegression(C=strength, max_iter=300), features, labels, method="predict_proba"
        )
        print(
            f"cleanlab, C={strength}: "
            f"{np.sum(np.argsort(get_label_quality_scores(labels, probabilities))[:75] < 50)} of 50"
        )
