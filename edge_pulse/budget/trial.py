"""One release's measurements of a policy: what each layer matters, and the error of a copy."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing

import torch
from torch import Tensor

from edge_pulse.budget import curvature, gradients, grid
from edge_pulse.budget.curvature import Curvature
from edge_pulse.budget.grid import GridCopy
from edge_pulse.budget.layers import Layer
from edge_pulse.budget.running import Runner
from edge_pulse.budget.samples import Inputs, Samples
from edge_pulse.errors import EdgePulseError

MOST_EXACT_IDLE_VALUES = 256  # such as a log_std, which only an exploring robot uses

# The search's time grows faster than the weights, so a large policy searches only small layers.
_MOST_SEARCHED_WEIGHTS = 2**22
_MOST_SEARCHED_SIDE = 4096
_MOST_SMALL_LAYER_WEIGHTS, _MOST_SMALL_LAYER_SIDE = 2**17, 512
_PROBES, _PROBE_ROWS = 20, 48
_LARGE_PROBES, _LEAST_PROBE_ROWS, _LARGE_PROBE_VALUES = 4, 4, 2**15
_FIRST_PROBES = 2  # times as many, when there is no earlier estimate
_HELD_OUT_ROWS, _LARGE_HELD_OUT_ROWS = 256, 32  # in one batch
# So many of the largest searched layers also make up for the others' errors. Each costs a pass.
_MENDING_LAYERS, _MENDING_BATCHES, _MENDING_ROWS = 3, 2, 512
# In a deeper policy, `Curvature` understates what such moves do, and they overshoot.
_MOST_SHALLOW_LAYERS = 4
_MENDED_SHARE = 0.7  # the rest of what the samples show may be their own
_OVERSHOT = 1.25  # times the error without mending
_LARGE_MENDING_BATCHES, _JUDGING_ROWS, _GENTLE_SHARE = 8, 16, 0.15
_NUDGE_PER_RMS = 1 / 64
_NOISE_PER_RMS = 1e-5  # of the actions; a GPU need not give the same ones twice


class Trial:
    def __init__(
        self,
        runner: Runner,
        samples: Samples,
        layers: dict[str, Layer],
        earlier: dict[str, Curvature],
    ) -> None:
        """`layers` are those that may be rounded, and `earlier` the last trial's curvatures."""
        self._runner, self._samples, self._layers = runner, samples, layers
        self._is_large = sum(layer.size for layer in layers.values()) > _MOST_SEARCHED_WEIGHTS
        # New probes for new weights, even on the same observations, and yet the same in every run.
        seed = sum(int(layer.fingerprint[:8], 16) for layer in layers.values())
        self._random = torch.Generator().manual_seed(seed)
        self.reference = self._actions({})
        if not self.reference.isfinite().all():
            raise EdgePulseError(
                "the policy's own actions hold a NaN or an infinity; check its weights and "
                "normaliser"
            )
        self.gradient_problem: str | None = None
        self.curvatures = self._from_gradients(earlier) if layers else {}
        rest = {
            name: layer
            for name, layer in layers.items()
            if name not in self.curvatures and layer.size > MOST_EXACT_IDLE_VALUES
        }
        self.curvatures |= self._from_nudges(rest)
        self._whole = {name for name, found in self.curvatures.items() if found.is_whole}
        self._is_shallow = not self._is_large and len(self._whole) <= _MOST_SHALLOW_LAYERS
        # Then `act` may run another copy of the policy, and an error of 0 would mean nothing.
        self.is_blind = bool(rest) and not self.curvatures
        self.rounded = [
            n for n in layers if n in self.curvatures or (n in rest and self.curvatures)
        ]

    def follow(
        self,
        copies: dict[str, GridCopy],
        names: Collection[str],
        price: float,
        is_afresh: bool,
        aim: float,
        allowed: float,
    ) -> float:
        """Replace the copies of `names`, and return the error of all.

        A layer that is better sent exactly is left without a copy.
        """
        if is_afresh:
            return self._follow(copies, names, price, True, mending=())
        by_size = sorted((n for n in names if n in self._whole), key=lambda n: self._layers[n].size)
        mending = by_size[-_MENDING_LAYERS:]
        if not self._is_shallow:
            error = self._follow(copies, names, price, False, mending=())
            # A lower price would change the dithered layers' strides, which costs many releases.
            if self._is_large and mending and aim < error < math.inf:
                return self._mend(mending[-1], copies, price, error)
            return error
        plain = dict(copies)
        error = self._follow(copies, names, price, False, mending)
        if not error <= allowed:  # the price may be too high, or else the mending has overshot
            plain_error = self._follow(plain, names, price, False, mending=())
            if not error <= _OVERSHOT * plain_error:
                copies.clear()
                copies |= plain
                return plain_error
        return error

    def tensors_of(self, copies: Mapping[str, GridCopy]) -> dict[str, Tensor]:
        return {
            key: tensor
            for name, copy in copies.items()
            for key, tensor in self._layers[name].split(copy.values).items()
        }

    def error_of(self, copies: Mapping[str, GridCopy]) -> float:
        actions = self._actions(copies) if copies else self.reference
        return float((actions - self.reference).square().mean().sqrt())

    def _follow(
        self,
        copies: dict[str, GridCopy],
        names: Collection[str],
        price: float,
        is_afresh: bool,
        mending: Collection[str],
    ) -> float:
        olds = {name: copies.pop(name, None) for name in names}
        for name in sorted(names, key=mending.__contains__):
            old = None if is_afresh else olds[name]
            del olds[name]  # a large policy has no room for two sets of copies
            pull = self._pull_on(name, copies) if name in mending and old and copies else None
            if new := self._followed(name, old, price, pull):
                copies[name] = new
        return self.error_of(copies)

    def _mend(self, name: str, copies: dict[str, GridCopy], price: float, error: float) -> float:
        """Let one layer of a large policy make up for the others, and return the error left.

        A gentle first try shows how hard to pull. It is judged on rows that are not held out, or
        the error would be understated.
        """
        others = dict(copies)
        copy = others.pop(name, None)
        if copy is None or (pull := self._pull_on(name, others)) is None:
            return error
        if not (first := self._followed(name, copy, price, _GENTLE_SHARE * pull)):
            return error
        batches = list(self._samples.fitted(_MENDING_BATCHES, _JUDGING_ROWS, self._random))
        exact, before, after = (
            self._actions(each, batches) for each in ({}, copies, others | {name: first})
        )
        change = after - before
        share = _GENTLE_SHARE * float((exact - before) @ change / (change @ change))
        if not (share > 0 and (new := self._followed(name, copy, price, min(share, 1) * pull))):
            return error
        if not (mended_error := self.error_of(others | {name: new})) <= _OVERSHOT * error:
            return error
        copies[name] = new
        return mended_error

    def _followed(
        self, name: str, copy: GridCopy | None, price: float, pull: Tensor | None
    ) -> GridCopy | None:
        layer, found = self._layers[name], self.curvatures.get(name)
        if found is None:
            return grid.idle(copy, layer.matrix)
        if found.is_whole:
            return grid.searched(copy, layer.matrix, found, price, self._is_shallow, pull)
        way = grid.tracked if layer.is_buffer else grid.dithered
        return way(copy, layer.matrix, found, price)

    def _pull_on(self, name: str, others: Mapping[str, GridCopy]) -> Tensor | None:
        """The slope, along this layer's weights, of half the squared error that `others` cause."""
        layer, copy = self._layers[name], self.tensors_of(others)
        count, rows = _MENDING_BATCHES, _MENDING_ROWS
        if self._is_large:
            count, rows = _LARGE_MENDING_BATCHES, self._large_rows
        batches = self._samples.fitted(count, rows, self._random)
        probes = gradients.probe(self._runner, layer.tensors, batches, self._random, copy)
        try:
            with closing(probes):
                pulls = [layer.gradient_in(each) for each in probes]
        except (RuntimeError, EdgePulseError):  # such as a lack of memory; it costs only bytes
            return None
        return _MENDED_SHARE * torch.stack(pulls).mean(0) if pulls else None

    @property
    def _large_rows(self) -> int:
        affordable = _LARGE_PROBE_VALUES // self._samples.values_per_row
        return min(max(affordable, _LEAST_PROBE_ROWS), _PROBE_ROWS)

    def _actions(self, copies: Mapping[str, GridCopy], given: Sequence[Inputs] = ()) -> Tensor:
        """On the held-out rows, unless batches are given."""
        rows = _LARGE_HELD_OUT_ROWS if self._is_large else _HELD_OUT_ROWS
        weights, batches = self.tensors_of(copies), given or self._samples.held_out(rows)
        actions = [self._runner.act(batch, weights, -n) for n, batch in enumerate(batches)]
        return torch.cat([each.flatten().cpu() for each in actions]).double()

    def _from_gradients(self, earlier: dict[str, Curvature]) -> dict[str, Curvature]:
        count, rows = (
            (_LARGE_PROBES, self._large_rows) if self._is_large else (_PROBES, _PROBE_ROWS)
        )
        count *= 1 if earlier else _FIRST_PROBES
        batches = self._samples.fitted(count, rows, self._random)
        tensors = {k: t for layer in self._layers.values() for k, t in layer.tensors.items()}
        probes = gradients.probe(self._runner, tensors, batches, self._random)
        try:
            return curvature.measure(self._layers, self._searched(), probes, earlier)
        except (RuntimeError, EdgePulseError) as error:  # it has just run without gradients
            self.gradient_problem = str(error.__cause__ or error).partition("\n")[0]
            return {}
        finally:
            probes.close()

    def _searched(self) -> set[str]:
        most_weights, most_side = (
            (_MOST_SMALL_LAYER_WEIGHTS, _MOST_SMALL_LAYER_SIDE)
            if self._is_large
            else (_MOST_SEARCHED_WEIGHTS, _MOST_SEARCHED_SIDE)
        )
        return {
            name
            for name, layer in self._layers.items()
            if not layer.is_buffer and layer.size <= most_weights and max(layer.shape) <= most_side
        }

    def _from_nudges(self, layers: dict[str, Layer]) -> dict[str, Curvature]:
        """Tell what layers without a gradient matter from one nudge of all: nothing, as a rule."""
        generator, nudged, sizes = torch.Generator().manual_seed(0), {}, {}
        for name, layer in layers.items():
            matrix = layer.matrix
            sizes[name] = _NUDGE_PER_RMS * (float(matrix.square().mean().sqrt()) or 1.0)
            signs = torch.randint(2, matrix.shape, generator=generator, dtype=torch.int8) * 2 - 1
            nudged[name] = GridCopy(matrix.add(signs.to(matrix.device), alpha=sizes[name]), 1.0)
        error = self.error_of(nudged)
        if error <= _NOISE_PER_RMS * float(self.reference.square().mean().sqrt()):
            return {}
        self.gradient_problem = self.gradient_problem or f"none reaches {next(iter(layers))!r}"
        each = (error if math.isfinite(error) else 1.0) ** 2 / sum(x.size for x in layers.values())
        return {
            name: Curvature(
                torch.full(layer.shape[:1], each / sizes[name] ** 2, device=layer.first.device),
                torch.ones(layer.shape[1], device=layer.first.device),
            )
            for name, layer in layers.items()
        }
