"""One release's measurements of a policy: what each layer matters, and the error of a copy."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from edge_pulse.budget import curvature, gradients, grid
from edge_pulse.budget.curvature import Curvature
from edge_pulse.budget.grid import GridCopy
from edge_pulse.budget.layers import Layer
from edge_pulse.budget.running import Runner
from edge_pulse.budget.samples import Samples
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
_NUDGE_PER_RMS = 1 / 64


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
        self.rounded = [name for name in layers if name in self.curvatures or name in rest]

    def follow(self, name: str, copy: GridCopy | None, price: float) -> GridCopy | None:
        """Return a layer's next copy, or None if it is better sent exactly."""
        layer, found = self._layers[name], self.curvatures.get(name)
        if found is None:
            return grid.idle(copy, layer.matrix)
        way = (
            grid.tracked if layer.is_buffer else grid.searched if found.is_whole else grid.dithered
        )
        return way(copy, layer.matrix, found, price)

    def tensors_of(self, copies: Mapping[str, GridCopy]) -> dict[str, Tensor]:
        return {
            key: tensor
            for name, copy in copies.items()
            for key, tensor in self._layers[name].split(copy.values).items()
        }

    def error_of(self, copies: Mapping[str, GridCopy]) -> float:
        actions = self._actions(self.tensors_of(copies)) if copies else self.reference
        return float((actions - self.reference).square().mean().sqrt())

    def _actions(self, weights: Mapping[str, Tensor]) -> Tensor:
        batches = self._samples.held_out(_LARGE_HELD_OUT_ROWS if self._is_large else _HELD_OUT_ROWS)
        actions = [self._runner.act(batch, weights, -n) for n, batch in enumerate(batches)]
        return torch.cat([each.flatten().cpu() for each in actions]).double()

    def _from_gradients(self, earlier: dict[str, Curvature]) -> dict[str, Curvature]:
        count, rows = _PROBES, _PROBE_ROWS
        if self._is_large:
            affordable = _LARGE_PROBE_VALUES // self._samples.values_per_row
            count, rows = _LARGE_PROBES, min(max(affordable, _LEAST_PROBE_ROWS), rows)
        # New probes for new weights, even on the same observations, and yet the same in every run.
        seed = sum(int(layer.fingerprint[:8], 16) for layer in self._layers.values())
        random = torch.Generator().manual_seed(seed)
        batches = self._samples.fitted(count if earlier else _FIRST_PROBES * count, rows, random)
        tensors = {k: t for layer in self._layers.values() for k, t in layer.tensors.items()}
        probes = gradients.probe(self._runner, tensors, batches, random)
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
        if error == 0:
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
