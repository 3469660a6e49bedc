"""Maps a saved model's arrays, by name, onto the layout of the installed code.

A release can therefore add a ranker or a signal without a new format: the new ranker's arrays take
their initial values, and the new signal has weight 0, so the stored model's scores do not change.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from localecb.core.packing import RowPacker
from localecb.core.tables import Arrays, Tables
from localecb.ensemble.builder import ModelLayout
from localecb.errors import InputError, RankerError
from localecb.model.migrations import Manifest
from localecb.model.model import Model
from localecb.scenario.ranker_registry import get_installed_ranker_names, load_ranker_class


def describe_layout(model: Model) -> Manifest:
    """Return the manifest's entries for the rankers, the signals and the users' arrays."""
    layout = model.state.layout
    return {
        "rankers": {
            name: {
                "type": f"{type(ranker).__module__}:{type(ranker).__qualname__}",
                "state_version": ranker.state_version,
            }
            for name, ranker in layout.rankers.items()
        },
        "signals": layout.signal_names,
        "user_arrays": model.state.packer.array_names,
    }


def find_unused_arrays(model: Model, arrays: Arrays) -> list[str]:
    """Return the shared `arrays` that start as zeros and still are, and so need not be stored."""
    return [
        name
        for name, spec in model.state.layout.specs.items()
        if spec.scope != "user" and not (np.any(spec.initial) or arrays[name].any())
    ]


def check_ranker_classes(directory: Path, manifest: Manifest) -> None:
    """Raise `RankerError` unless every ranker of the model is installed, with its state version."""
    for name, entry in manifest["rankers"].items():
        if name not in get_installed_ranker_names():
            raise RankerError(
                f"ranker {name!r} ({entry.get('type')}) is not installed, "
                f"and the model in {directory} needs it",
                "ranker",
            )
        if (version := load_ranker_class(name).state_version) != entry["state_version"]:
            raise RankerError(
                f"ranker {name!r} has state_version {version}, but the model in {directory} was "
                f"saved with {entry['state_version']}; install that version of it, or train again",
                "ranker",
            )


def rename_arrays(arrays: Arrays, manifest: Manifest) -> Arrays:
    """Return stored `arrays` under their current names."""
    new_names = manifest.get("renamed_arrays", {})
    return {new_names.get(name, name): array for name, array in arrays.items()}


def convert_arrays(directory: Path, manifest: Manifest, stored: Arrays, model: Model) -> Arrays:
    """Return the shared rows of `model` from the `stored` ones. Its catalogue must be loaded.

    Raises `InputError` for arrays that this code would read as other numbers than were saved.
    """
    layout, arrays = model.state.layout, rename_arrays(stored, manifest)
    new_prefixes = tuple(f"{name}." for name in layout.rankers if name not in manifest["rankers"])
    initial_specs = {
        name: spec
        for name, spec in layout.specs.items()
        if name.startswith(new_prefixes) or name in manifest.get("initial_arrays", ())
    }
    arrays |= Tables(initial_specs).get_trimmed_arrays(model.row_counts)
    if manifest["signals"] != layout.signal_names:
        arrays |= _convert_signals(directory, manifest["signals"], arrays, layout)
    different = set(layout.specs).symmetric_difference(arrays)
    for name in layout.specs.keys() & arrays.keys():
        array, spec = arrays[name], layout.specs[name]
        row_shape = array.shape[array.ndim - len(spec.shape) :]
        if (array.dtype, row_shape) != (np.dtype(spec.dtype), spec.shape):
            different.add(name)
    if different:
        raise _make_layout_error(directory, sorted(different))
    return arrays


def create_user_converter(
    directory: Path, manifest: Manifest, stored: Arrays, model: Model
) -> Callable[[list[bytes]], list[bytes]]:
    """Return a function from stored packed users to those of `model`, which has its shared rows."""
    packer, stored_names = model.state.packer, manifest["user_arrays"]
    if stored_names == packer.array_names:
        return lambda packed: packed
    stored_packer = RowPacker({name: stored[name] for name in stored_names if name in stored})
    if stored_packer.array_names != stored_names:
        raise _make_layout_error(directory, stored_names)

    def convert_users(packed: list[bytes]) -> list[bytes]:
        default_rows = packer.unpack([b""] * len(packed))
        return packer.pack(default_rows | rename_arrays(stored_packer.unpack(packed), manifest))

    return convert_users


def _convert_signals(
    directory: Path, stored_signals: list[str], arrays: Arrays, layout: ModelLayout
) -> Arrays:
    if removed := [name for name in stored_signals if name not in layout.signal_names]:
        raise InputError(f"the model in {directory} has unknown signals: {', '.join(removed)}")
    indices = [layout.signal_names.index(name) for name in stored_signals]
    weights = np.zeros(len(layout.signal_names))
    covariance = np.array(layout.specs["stacking.covariance"].initial)
    weights[indices] = arrays["stacking.weights"]
    covariance[np.ix_(indices, indices)] = arrays["stacking.covariance"]
    return {"stacking.weights": weights, "stacking.covariance": covariance}


def _make_layout_error(directory: Path, array_names: Sequence[str]) -> InputError:
    names = ", ".join(array_names)
    return InputError(f"the model in {directory} has another layout of these arrays: {names}")
