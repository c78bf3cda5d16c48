"""Reads a student in whichever form it was saved."""

from pathlib import Path

from kdjax.export import description, folder, tensors
from kdjax.export.description import Description
from kdjax.models.base import Variables
from kdjax.models.catalogue import ModelLike


def read(path: Path, module: ModelLike | None) -> tuple[Description, Variables]:
    path = folder.find(path)
    document = (tensors if path.is_file() else folder).read_description(path)
    saved = description.from_json(document, module, source=path)
    if path.is_file():
        return saved, tensors.read_variables(path, saved.shapes())
    return saved, folder.read_variables(path, document, saved.shapes())
