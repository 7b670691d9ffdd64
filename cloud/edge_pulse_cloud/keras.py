"""A Keras 3 callback that publishes the model as it trains, on any backend."""

from functools import partial
from typing import Any

from edge_pulse.extras import require_extra

require_extra("keras", "keras")

from keras.callbacks import Callback  # noqa: E402

from edge_pulse_cloud.checkpoints import Checkpoint  # noqa: E402
from edge_pulse_cloud.training.adapter import Adapter  # noqa: E402
from edge_pulse_cloud.training.keras_actor import actor_of, computes_in_16_bits  # noqa: E402

__all__ = ["PublishCallback"]


class PublishCallback(Adapter, Callback):  # type: ignore[misc,unused-ignore]
    """Pass it to `fit`. In a loop of your own, call it with the model and the step."""

    _trainer = "Keras"

    _step = 0

    def __call__(self, model: Any, step: int) -> None:
        self._schedule.offer(partial(self._make, model, int(step)), int(step))

    def on_train_begin(self, logs: object = None) -> None:
        self._step = 0
        self._schedule.open()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self._step += 1
        self._schedule.offer(self._make_fitted, self._step)

    def on_train_end(self, logs: object = None) -> None:
        # Even if no batch was skipped, since EarlyStopping may have restored earlier weights.
        if self._step:
            self._schedule.publish(self._make_fitted, self._step, is_final=True)
        self.close()

    def _make_fitted(self) -> Checkpoint:
        model = self.model  # on JAX, reading it brings the weights up to date, which takes time
        # A train_step of the user's own may leave that optimizer out, or unused.
        updates = int(model.optimizer.iterations.numpy()) if model.optimizer else 0
        return self._make(model, updates or self._step)

    def _make(self, model: Any, step: int) -> Checkpoint:
        # A robot computes in float32, so the rounding of mixed precision would fail the comparison.
        act = None if computes_in_16_bits(model) else partial(model, training=False)
        return self._release(actor_of(model), act, step)
