"""One block as moves from its old words, in the style that suits it."""

from enum import IntEnum

import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.moves import model as models
from edge_pulse.codec.moves.lists import read_list, write_list
from edge_pulse.codec.moves.model import Axis, Model
from edge_pulse.codec.moves.strings import BitReader, BitWriter, unzigzag, zigzag
from edge_pulse.codec.moves.symbols import read_words, write_words
from edge_pulse.codec.moves.words import Form
from edge_pulse.codec.scan import small_floats
from edge_pulse.codec.wire import Reader, damaged

_LEAST_MODELLED_WORDS, _LEAST_MODELLED_CHANGES = 64, 24
_SPARSE_WORDS = 32  # a block is sparse if fewer than one in so many changed
_MOST_SMALL_WORDS = 4096  # a list may beat the tables of so few
_LEAST_SPLIT_WORDS = 1 << 17
_SPLIT_OCTAVES = 4  # words that change more often than about one time in 2 ** this are modelled
_STYLE_BITS, _SCALE_BITS, _EXPONENT_BITS = 2, 11, 8


class Style(IntEnum):
    LISTED = 0
    MODELLED = 1
    SPLIT = 2  # small floats are modelled, and the rest listed


def write_moves(old: Array, new: Array, columns: int, mantissa_bits: int) -> bytes | None:
    """Return the coding. It is empty if nothing changed, and None if it is longer than `new`."""
    is_changed = old != new
    changed = is_changed.nonzero()[0]
    if not changed.size:
        return b""
    used = int(np.bitwise_or.reduce(old[changed] | new[changed])) | 1 << mantissa_bits
    form = Form.of(new.itemsize, mantissa_bits, (used & -used).bit_length() - 1)
    is_sparse, bodies = _SPARSE_WORDS * changed.size < new.size, []
    may_list = is_sparse or new.size <= _MOST_SMALL_WORDS
    if new.size >= _LEAST_MODELLED_WORDS and changed.size >= _LEAST_MODELLED_CHANGES:
        scale, is_masked = models.fit_scale(form, old, new, changed)
        if is_sparse and form.is_float and not is_masked and new.size >= _LEAST_SPLIT_WORDS:
            may_list, bodies = False, [_split(form, old, new, is_changed, scale)]
        else:
            model = models.fit_levels(form, old, new, columns, scale, is_masked)
            if form.is_float or not is_sparse or any(model.axes):
                bodies = [_modelled(form, old, new, columns, model)]
    if not bodies or may_list:
        write_list(writer := _start(Style.LISTED, form), form, old, new, is_changed)
        bodies.append(writer.padded())
    body = min(bodies, key=len)
    return body if len(body) <= new.nbytes else None


def _start(style: Style, form: Form) -> BitWriter:
    writer = BitWriter()
    writer.fields(style, _STYLE_BITS)
    writer.numbers(form.idle, 0)
    return writer


def _modelled(form: Form, old: Array, new: Array, columns: int, model: Model) -> bytes:
    writer = _start(Style.MODELLED, form)
    writer.fields(model.scale - models.LEAST_SCALE, _SCALE_BITS)
    for axis in model.axes:
        writer.numbers(axis.pitch if axis else 0, 1)
        if axis:
            writer.run(zigzag(axis.steps))
    rest = write_words(writer, form, old, new, model.scales(new.size, columns))
    return writer.padded() + rest


def _split(form: Form, old: Array, new: Array, is_changed: Array, scale: int) -> bytes:
    exponent = min(max((scale >> 2) + _SPLIT_OCTAVES, 1), form.top_exponent)
    writer = _start(Style.SPLIT, form)
    writer.fields([scale - models.LEAST_SCALE, exponent], [_SCALE_BITS, _EXPONENT_BITS])
    members, small = small_floats(old, exponent << form.mantissa + form.idle)
    is_changed[members] = False
    write_list(writer, form, old, new, is_changed)
    rest = b""
    if members.size:
        rest = write_words(writer, form, small, new[members], np.full(members.size, scale))
    return writer.padded() + rest


def read_moves(reader: Reader, old: Array, new: Array, columns: int, mantissa_bits: int) -> None:
    """Fill `new`."""
    body = BitReader(reader.peek(new.nbytes))
    style = body.field(_STYLE_BITS)
    form = Form.of(new.itemsize, mantissa_bits, body.number(0, mantissa_bits))
    scale = 0 if style == Style.LISTED else body.field(_SCALE_BITS) + models.LEAST_SCALE
    new[:] = old
    if style == Style.LISTED:
        read_list(body, form, new)
    elif style == Style.MODELLED:
        model = Model(scale, [_read_axis(body, lines) for lines in (new.size // columns, columns)])
        new[:] = read_words(body, form, old, model.scales(new.size, columns))
    elif style == Style.SPLIT and form.is_float:
        if (exponent := body.field(_EXPONENT_BITS)) > form.top_exponent:
            raise damaged("an exponent is out of range")
        members, small = small_floats(old, exponent << mantissa_bits)
        read_list(body, form, new)
        if members.size:
            new[members] = read_words(body, form, small, np.full(members.size, scale))
    else:
        raise damaged("a block's moves do not fit it")
    reader.take(body.bytes_taken)


def _read_axis(body: BitReader, lines: int) -> Axis | None:
    if not (pitch := body.number(1, models.MOST_PITCH)):
        return None
    if lines > models.MOST_LINES:
        raise damaged("a block has too many levels")
    return Axis(pitch, unzigzag(body.run(lines, 2 * (1 - models.LEAST_LEVEL))))
