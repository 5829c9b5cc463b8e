"""Clusters of images that must stay in one split: near-duplicates, and the members of a table's group."""

from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from senet_gluon.data.decoding import Source
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.data.near_duplicates import find_near_duplicates
from senet_gluon.environment import log
from senet_gluon.errors import format_list


def assign_clusters(
    splits: dict[str, ImageDataset], thumbnails: dict[str, np.ndarray]
) -> dict[str, ImageDataset]:
    """A cluster is named by its smallest id, so an image without relatives keeps its own."""
    names = list(splits)
    starts = np.cumsum([0, *map(len, splits.values())])
    ids = np.concatenate([np.asarray(samples.ids) for samples in splits.values()])
    unique_ids, first_indices, nodes = np.unique(ids, return_index=True, return_inverse=True)
    edges = [np.zeros((0, 2), int)]

    def get_source(node: int) -> Source:
        split = int(np.searchsorted(starts, first_indices[node], "right")) - 1
        return splits[names[split]].get_source(first_indices[node] - starts[split])

    if thumbnails.keys() == splits.keys():
        edges.append(
            find_near_duplicates(
                np.concatenate([thumbnails[name] for name in names])[first_indices], get_source
            )
        )
    grouped = [
        (samples.groups, nodes[start:][: len(samples)])
        for samples, start in zip(splits.values(), starts)
        if samples.groups is not None
    ]
    if grouped:
        groups, members = map(np.concatenate, zip(*grouped))
        _, representatives, inverse = np.unique(groups, return_index=True, return_inverse=True)
        edges.append(np.column_stack([members, members[representatives[inverse]]]))
    rows, columns = np.concatenate(edges).T
    _, components = connected_components(
        coo_array((np.ones(len(rows)), (rows, columns)), (len(unique_ids),) * 2), directed=False
    )
    clusters = unique_ids[np.unique(components, return_index=True)[1]][components[nodes]]
    return {
        name: replace(splits[name], clusters=values)
        for name, values in zip(names, np.split(clusters, starts[1:-1]))
    }


def report_conflicting_labels(samples: ImageDataset) -> None:
    _, first_indices, inverse = np.unique(np.asarray(samples.ids), return_index=True, return_inverse=True)
    differs = (samples.labels != samples.labels[first_indices[inverse]]).reshape(len(samples), -1).any(axis=1)
    if len(conflicts := np.flatnonzero(differs)):
        pairs = [
            f"{samples.get_name(first_indices[inverse[index]])} = {samples.get_name(index)}"
            for index in conflicts[:3]
        ]
        log.warning(
            "%d images are identical to an image with another label, such as %s.",
            len(conflicts),
            format_list(pairs),
        )
