"""Answers other than plain JSON: arrays, meshes and a case's own files."""

from collections.abc import Sequence

import numpy as np
from isal import igzip
from starlette.responses import FileResponse, Response

from ....storage.errors import UsageError
from ....storage.formats.meshes import Surface, to_glb
from ....storage.formats.pages import embedded
from ....storage.grid import Array
from ....storage.zarr.store import Store

_SANDBOX = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
)


def _packed(content: bytes, media_type: str, **headers: str) -> Response:
    """Compressed, since the server may be at the far end of a tunnel."""
    return Response(igzip.compress(content, 1), 200, {"content-encoding": "gzip", **headers}, media_type)


def as_json(value: object) -> Response:
    """Quick for long lists, and safe for any name or number that a record may hold."""
    return _packed(embedded(value).encode(), "application/json")


def as_array(array: Array) -> Response:
    """Little-endian values in C order. The header `dtype` has their type."""
    array = array if array.dtype in (np.int16, np.uint16) else array.astype(np.float32)
    return _packed(array.tobytes(), "application/octet-stream", dtype=array.dtype.name)


def as_meshes(surfaces: Sequence[Surface]) -> Response:
    return _packed(to_glb(surfaces), "model/gltf-binary")


def as_attachment(store: Store, name: str) -> Response:
    """Only a file that the case lists. A page among them runs apart from the workspace, and can ask it nothing."""
    if name not in store.attachments or not store.attachment(name).resolve().is_relative_to(store.path.resolve()):
        raise UsageError(f"This case has no file {name[:80]!r}. It has {', '.join(store.attachments[:9]) or 'none'}.")
    return FileResponse(store.attachment(name), headers={"content-security-policy": _SANDBOX})
