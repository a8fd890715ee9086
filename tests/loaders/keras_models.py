"""Keras models that tell what they were shown."""

import keras
import tensorflow as tf


class Recorder(keras.Model):
    """Predicts each row's id, and records the rows and weights of each epoch."""

    def __init__(self):
        super().__init__()
        self.bias = self.add_weight(shape=(), initializer="zeros")
        self.log = Log()
        self.compile("sgd", "mse", jit_compile=False)

    def call(self, features):
        return tf.cast(features["id"], tf.float32)[:, None] + 0 * self.bias

    def train_step(self, data):
        return super().train_step(self._recorded("train", data))

    def test_step(self, data):
        return super().test_step(self._recorded("test", data))

    def _recorded(self, phase, data):
        rows = data[0]["id"]
        weights = data[2] if len(data) == 3 else tf.ones_like(rows)
        tf.numpy_function(lambda *arrays: self.log.add(phase, *arrays), [rows, weights], [])
        return data

    def fit(self, *args, callbacks=(), **kwargs):
        return super().fit(*args, callbacks=[self.log, *callbacks], verbose=0, **kwargs)

    def evaluate(self, *args, callbacks=None, **kwargs):
        return super().evaluate(*args, callbacks=callbacks or [self.log], **kwargs)


class Log(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.rows, self.weights = {"train": [], "test": []}, {"train": [], "test": []}

    def on_epoch_begin(self, epoch, logs=None):
        self._begin("train")

    def on_test_begin(self, logs=None):
        self._begin("test")

    def add(self, phase, rows, weights):
        self.rows[phase][-1].extend(rows.tolist())
        self.weights[phase][-1].extend(weights.tolist())

    def _begin(self, phase):
        self.rows[phase].append([])
        self.weights[phase].append([])
