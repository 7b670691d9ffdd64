"""Finds the tensors in a release's files, and cuts them out as pieces for the weight codec."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from edge_pulse.codec.dtypes import BY_DTYPE, Array
from edge_pulse.containers import hdf5, onnx, safetensors, zips
from edge_pulse.containers.layout import Cut, Parts, SplitFile, write_layout
from edge_pulse.containers.spans import MalformedError, Span

# Smaller integer tensors are shapes and indices, which cost less among the other bytes.
_LEAST_INTEGER_BYTES = 256

_Found = tuple[str, Span]


def find_spans(name: str, data: bytes) -> list[tuple[str, Span]]:
    """Return a file's tensors, each with the name of the file that holds its bytes.

    Their order is meant to be the same in the model's next export. Raises MalformedError.
    """
    for finder in (safetensors, zips, hdf5, onnx):
        if finder.resembles(data):
            return [(_holder(name, span), span) for span in finder.find_spans(data)]
    return []


def tensors_in(name: str, files: Mapping[str, bytes]) -> Iterator[tuple[str, Array]]:
    """Views of a safetensors or ONNX file's tensors, which devices check too.

    A torch archive may hold unset memory, and an HDF5 file an optimiser's state or any other data.
    """
    if safetensors.resembles(files[name]) or onnx.resembles(files[name]):
        with suppress(MalformedError):
            for holder, span in find_spans(name, files[name]):
                if span.offset < span.end <= len(files.get(holder, b"")):
                    yield span.name, span.view_of(files[holder])


def named_tensors(files: Mapping[str, bytes]) -> dict[str, Array]:
    """Those of all the safetensors files."""
    holders = (name for name in sorted(files) if safetensors.resembles(files[name]))
    return {name: array for holder in holders for name, array in tensors_in(holder, files)}


def _holder(name: str, span: Span) -> str:
    if span.location is None:
        return name
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), span.location))


def split_files(files: Mapping[str, bytes], max_tensors: int) -> Parts:
    """Return parts that `join_files` turns back into the same bytes. Tensors are not copied."""
    found: list[_Found] = []
    for name in sorted(files):
        with suppress(MalformedError):  # it ships whole
            found += find_spans(name, files[name])
    spans: defaultdict[str, dict[str, Span]] = defaultdict(dict)
    for label, (name, span) in _labelled(_chosen(found, files, max_tensors)).items():
        spans[name][label] = span

    wholes = {name: np.frombuffer(data, np.uint8) for name, data in files.items()}
    pieces: dict[str, Array] = {}
    split = []
    for number, name in enumerate(sorted(spans)):
        data, kept, end = wholes.pop(name), [], 0
        file = SplitFile(name, f"rest:{number}", [])
        for label, span in sorted(spans[name].items(), key=lambda item: item[1].offset):
            pieces[label] = data[span.offset : span.end].view(span.dtype).reshape(span.shape)
            kept.append(data[end : span.offset])
            file.cuts.append(Cut(span.offset - end, label))
            end = span.end
        pieces[file.rest] = np.concatenate([*kept, data[end:]])
        split.append(file)
    return Parts(wholes, pieces, write_layout(split, pieces) if split else None)


def _chosen(found: list[_Found], files: Mapping[str, bytes], max_tensors: int) -> list[_Found]:
    """Keep, in their order, the largest spans that lie inside a file and do not overlap."""
    sizes: dict[int, int] = {}
    ends = dict.fromkeys(files, 0)
    for number, (name, span) in sorted(enumerate(found), key=lambda item: item[1][1].offset):
        size_bytes = span.end - span.offset
        least_bytes = 1 if BY_DTYPE[span.dtype].mantissa_bits else _LEAST_INTEGER_BYTES
        fits = name in files and ends[name] <= span.offset and span.end <= len(files[name])
        if fits and size_bytes >= least_bytes:
            sizes[number], ends[name] = size_bytes, span.end
    largest = sorted(sizes, key=lambda number: (-sizes[number], number))[: max(max_tensors, 0)]
    return [found[number] for number in sorted(largest)]


def _labelled(found: list[_Found]) -> dict[str, _Found]:
    """Name each tensor by its dtype, its shape and how many such came before.

    The codec pairs tensors by name, and exports change the names of both tensors and files.
    """
    seen: Counter[str] = Counter()
    labelled = {}
    for name, span in found:
        kind = f"{BY_DTYPE[span.dtype].code}:{'x'.join(map(str, span.shape))}"
        labelled[f"{kind}:{seen[kind]}"] = name, span
        seen[kind] += 1
    return labelled
