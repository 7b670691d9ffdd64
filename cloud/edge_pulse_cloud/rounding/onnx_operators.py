"""ONNX's operators in torch. Each takes a node's inputs in order and its attributes by name.

What was an attribute in early opsets and is an input now, such as `axes`, has one name for both.
All must work under `torch.vmap`, so none writes in place, or reads a value that a row decides.
Rare options are not built: a graph that uses one fails `OnnxModel`'s check against ONNX Runtime.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from onnx.helper import tensor_dtype_to_np_dtype
from torch import Tensor
from torch.nn import functional as F

Operator = Callable[..., Any]


def _ints(values: Any) -> list[int]:
    return values.reshape(-1).tolist() if isinstance(values, Tensor) else list(values or ())


def _cast(x: Tensor, to: int, **_: Any) -> Tensor:
    return x.to(torch.from_numpy(np.empty(0, tensor_dtype_to_np_dtype(to))).dtype)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(_ints(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(_ints(axes))
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in _ints(axes)), x)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    for i, (start, end) in enumerate(zip(_ints(starts), _ints(ends), strict=True)):
        axis, step = _ints(axes)[i] if _ints(axes) else i, _ints(steps)[i] if _ints(steps) else 1
        kept = range(x.shape[axis])[start:end:step]
        if step == 1:
            x = x.narrow(axis, kept.start, len(kept))
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.int64))
    return x


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> Any:
    return x.split_with_sizes(_ints(split), axis) if _ints(split) else x.chunk(num_outputs, axis)


def _split_to_sequence(x: Tensor, split: Any = None, axis: int = 0, keepdims: int = 1) -> Any:
    if split is None and not keepdims:
        return [x.unbind(axis)]
    return [torch.split(x, 1 if split is None else split.tolist(), axis)]


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, indices.reshape(-1).long() % x.shape[axis])
    return taken.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


def _pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant"
) -> Tensor:
    chosen, pads = _ints(axes) or range(x.ndim), _ints(pads)
    for axis, before, after in zip(chosen, pads, pads[len(chosen) :], strict=False):
        if mode == "constant":
            widths = [0, 0] * (x.ndim - 1 - axis % x.ndim) + [before, after]
            x = F.pad(x, widths, value=0 if value is None else float(value))
        elif before or after:
            places = np.pad(np.arange(x.shape[axis]), (before, after), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, torch.from_numpy(places))
    return x


def _reduction(over: Operator) -> Operator:
    def run(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if noop_with_empty_axes and not _ints(axes):
            return x
        return over(x, dim=_ints(axes) or list(range(x.ndim)), keepdim=bool(keepdims))

    return run


def _product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in dim), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, alpha: float = 1, beta: float = 1, **flips: int
) -> Tensor:
    y = (a.T if flips.get("transA") else a) @ (b.T if flips.get("transB") else b)
    y = y if alpha == 1 else alpha * y
    return y if c is None else y + beta * c


def _window(x: Tensor, kernel: Any, options: dict[str, Any]) -> tuple[list[int], Any, Any]:
    """The pads for `_pad`, the strides and the dilations of a convolution or a pool."""
    rank, auto = len(kernel), options.get("auto_pad", "NOTSET")
    strides, dilations = options.get("strides", [1] * rank), options.get("dilations", [1] * rank)
    pads = options.get("pads", [0] * 2 * rank)
    if auto.startswith("SAME"):
        totals = [
            max((math.ceil(size / stride) - 1) * stride + (width - 1) * gap + 1 - size, 0)
            for size, stride, width, gap in zip(
                x.shape[2:], strides, kernel, dilations, strict=True
            )
        ]
        less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
        pads = less + more if auto == "SAME_UPPER" else more + less
    return [0, 0, *pads[:rank], 0, 0, *pads[rank:]], strides, dilations


def _conv(x: Tensor, w: Tensor, b: Any = None, group: int = 1, **options: Any) -> Any:
    pads, strides, dilations = _window(x, w.shape[2:], options)
    conv = getattr(F, f"conv{w.ndim - 2}d")
    return conv(_pad(x, pads) if any(pads) else x, w, b, strides, 0, dilations, group)


def _conv_transpose(x: Tensor, w: Tensor, b: Any = None, group: int = 1, **options: Any) -> Any:
    pads, strides, dilations = _window(x, w.shape[2:], options)
    conv, extra = getattr(F, f"conv_transpose{w.ndim - 2}d"), options.get("output_padding", 0)
    return conv(x, w, b, strides, pads[2 : x.ndim], extra, group, dilations)


def _max_pool(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **options: Any) -> Any:
    pads, strides, dilations = _window(x, kernel_shape, options)
    pool = getattr(F, f"max_pool{len(kernel_shape)}d")
    return pool(_pad(x, pads, -math.inf), kernel_shape, strides, 0, dilations, bool(ceil_mode))


def _average_pool(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **options: Any) -> Any:
    pads, strides, _ = _window(x, kernel_shape, options)
    pool = getattr(F, f"avg_pool{len(kernel_shape)}d")
    counted = _pad(torch.ones_like(x), pads, options.get("count_include_pad", 0))
    mean, share = (
        pool(v, kernel_shape, strides, 0, bool(ceil_mode)) for v in (_pad(x, pads), counted)
    )
    return mean / share


def _resize(x: Tensor, _: Any, scales: Any = None, sizes: Any = None, **options: Any) -> Any:
    """As torch exports `interpolate`."""
    mode = options.get("mode", "nearest")
    size = _ints(sizes) or _ints((torch.tensor(x.shape) * scales).long())
    if mode == "nearest":
        return F.interpolate(x, size[2:])
    is_aligned = options.get("coordinate_transformation_mode") == "align_corners"
    mode = ("", "bi", "tri")[x.ndim - 3] + mode
    is_smoothed = bool(options.get("antialias"))
    return F.interpolate(x, size[2:], None, mode, is_aligned, antialias=is_smoothed)


def _standard(x: Tensor, axis: int, epsilon: float, centred: bool = True) -> Tensor:
    axes = list(range(axis % x.ndim, x.ndim))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    wide = wide - wide.mean(axes, keepdim=True) if centred else wide
    return (wide * (wide.square().mean(axes, keepdim=True) + epsilon).rsqrt()).to(x.dtype)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, **o: Any
) -> Any:
    y = _standard(x, axis, epsilon, o.get("centred", True)) * scale
    return y if bias is None else y + bias


def _by_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]


def _batch_norm(x: Tensor, *vectors: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    scale, bias, mean, variance = _by_channel(x, *vectors)
    return (x - mean) * (scale * (variance + epsilon).rsqrt()) + bias


def _group_norm(
    x: Tensor, *vectors: Tensor, epsilon: float = 1e-5, num_groups: int = 0, **_: Any
) -> Tensor:
    scale, bias = _by_channel(x, *vectors)
    groups = x.reshape(len(x), num_groups or x.shape[1], -1)
    return _standard(groups, 2, epsilon).reshape(x.shape) * scale + bias


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **options: Any) -> Any:
    is_packed = q.ndim == 3
    if is_packed:
        heads = options["q_num_heads"], options["kv_num_heads"], options["kv_num_heads"]
        q, k, v = (
            x.reshape(*x.shape[:2], n, -1).transpose(1, 2)
            for x, n in zip((q, k, v), heads, strict=True)
        )
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * options.get("scale", q.shape[-1] ** -0.5)
    if options.get("is_causal"):
        scores = scores + torch.full(scores.shape[-2:], -math.inf, dtype=q.dtype).triu(1)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    y = scores.softmax(-1) @ v
    return y.transpose(1, 2).flatten(2) if is_packed else y


def _lstm_step(x: Tensor, state: list[Tensor], r: Tensor, bias: Tensor, **_: Any) -> list[Tensor]:
    i, o, f, g = (x + state[0] @ r.T + bias).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def _gru_step(x: Tensor, state: list[Tensor], r: Tensor, bias: Tensor, **o: Any) -> list[Tensor]:
    h, gates = state[0], 2 * r.shape[1]
    z, reset = (x[:, :gates] + h @ r[:gates].T + bias[:gates]).sigmoid().chunk(2, -1)
    if o.get("linear_before_reset"):
        kept = reset * (h @ r[gates:].T + bias[gates:])
    else:
        kept = (reset * h) @ r[gates:].T + bias[gates:]
    return [(1 - z) * (x[:, gates:] + kept).tanh() + z * h]


def _rnn_step(x: Tensor, state: list[Tensor], r: Tensor, bias: Tensor, **o: Any) -> list[Tensor]:
    return [OPERATORS[o.get("activations", ["Tanh"])[0]](x + state[0] @ r.T + bias)]


def _recurrence(step: Operator, state_count: int) -> Operator:
    """torch's own recurrent layers do not work under vmap."""

    def run(x: Tensor, w: Tensor, r: Tensor, b: Any = None, *rest: Any, **options: Any) -> Any:
        zeros = torch.zeros(len(w), x.shape[1], r.shape[2], dtype=x.dtype)
        first = [zeros if s is None else s for s in (*rest[1:], None, None)[:state_count]]
        b = torch.zeros(len(w), 2 * w.shape[1], dtype=x.dtype) if b is None else b
        outputs, last = [], []
        for way in range(len(w)):
            order = -1 if way or options.get("direction") == "reverse" else 1
            (input_bias, state_bias), state, ys = b[way].chunk(2), [s[way] for s in first], []
            for driven in (x @ w[way].T + input_bias).unbind()[::order]:
                state = step(driven, state, r[way], state_bias, **options)
                ys.append(state[0])
            outputs.append(torch.stack(ys[::order]))
            last.append(state)
        return torch.stack(outputs, 1), *map(torch.stack, zip(*last, strict=True))

    return run


_SAME_IN_TORCH = (
    "Abs Acos Add Asin Atan Ceil Cos Cosh Erf Exp Floor Greater IsInf IsNaN Less Log MatMul Mul "
    "Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Atanh Where"
)

OPERATORS: dict[str, Operator] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_IN_TORCH.split()},
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a % b,
    "Pow": lambda a, b: a.pow(b).to(a.dtype),
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Sum": lambda *xs: reduce(torch.add, xs),
    "Clip": _clip,
    # Activations
    "Celu": F.celu,
    "Elu": F.elu,
    "Gelu": F.gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Mish": F.mish,
    "PRelu": lambda x, slope: x.where(x > 0, slope * x),
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: gamma * F.elu(x, alpha),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Swish": lambda x, alpha=1: x * (alpha * x).sigmoid(),
    # Shapes and places
    "Cast": _cast,
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "ConstantOfShape": lambda shape, value=None: (
        torch.zeros(()) if value is None else value.reshape(())
    ).expand(_ints(shape)),
    "Dropout": lambda x, *_, **__: x,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, tuple(_ints(shape)))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "GatherND": lambda x, indices, **_: x[indices.unbind(-1)],
    "Identity": lambda x: x,
    "Pad": _pad,
    "Range": lambda *bounds: torch.arange(*(x.item() for x in bounds), dtype=bounds[0].dtype),
    "Reshape": _reshape,
    "Resize": _resize,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda sequence, position: sequence[int(position)],
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": lambda x, axes=None: x.squeeze(_ints(axes)) if _ints(axes) else x.squeeze(),
    "Tile": lambda x, repeats: x.repeat(_ints(repeats)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Trilu": lambda x, k=0, upper=1: x.triu(int(k)) if upper else x.tril(int(k)),
    "Unsqueeze": _unsqueeze,
    # Reductions
    "ArgMax": lambda x, axis=0, keepdims=1, **_: x.argmax(axis, bool(keepdims)),
    "CumSum": lambda x, axis, **_: x.cumsum(int(axis), dtype=x.dtype),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "ReduceL1": _reduction(partial(torch.linalg.vector_norm, ord=1)),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, **over: x.square().sum(**over)),
    # Layers
    "Attention": _attention,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    "GRU": _recurrence(_gru_step, 1),
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LSTM": _recurrence(_lstm_step, 2),
    "LayerNormalization": _layer_norm,
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis),
    "MaxPool": _max_pool,
    "RMSNormalization": partial(_layer_norm, centred=False),
    "RNN": _recurrence(_rnn_step, 1),
}
