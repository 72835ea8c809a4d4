"""The layers of Wan's VAEs. Between them, activations are `[1, channels, frames, height, width]`."""

from __future__ import annotations

from typing import Protocol

from convolt import ops
from convolt.graph.tensor import Tensor
from convolt.models.networks.wan_vae.names import Names, layers_of
from convolt.models.tasks.autoencoder import FrameCache
from convolt.models.weights import Weights


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 4, 1)


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 4, 1, 2, 3)


class Conv:
    """A convolution that keeps the height and width, and pads no frames.

    A 2D kernel applies to each frame.
    """

    def __init__(self, weights: Weights, inputs: int, outputs: int | None, kernel: tuple[int, ...]) -> None:
        self.bias = weights.tensor("bias", [outputs])
        self.outputs = self.bias.shape[0]
        weight = weights.tensor("weight", [self.outputs, inputs, *kernel])
        self.weight = weight if len(kernel) == 3 else weight[:, :, None]
        self.padding = (0, kernel[-2] // 2, kernel[-1] // 2)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.conv3d(x, self.weight, self.bias, padding=self.padding)


class CausalConv:
    """A convolution that also sees the two frames before each. Its input is channels-last, like the cache."""

    def __init__(self, weights: Weights, inputs: int, outputs: int | None = None, size: int = 3) -> None:
        self._conv = Conv(weights, inputs, outputs, (3, size, size))
        self.outputs = self._conv.outputs

    def __call__(self, frames: Tensor, cache: FrameCache) -> Tensor:
        conv = self._conv
        if cache.is_first_step:  # zeros come before, so only the kernel's last plane counts
            cache.keep(after_zeros(frames, 1))
            return ops.conv3d(channels_first(frames), conv.weight[:, :, 2:], conv.bias, padding=conv.padding)
        frames = cache.preceded(frames)
        cache.keep(frames[:, -2:])
        return conv(channels_first(frames))


def after_zeros(frames: Tensor, count: int) -> Tensor:
    return ops.pad(frames, (0, 0, 0, 0, 0, 0, count, 0)) if count else frames


class RmsNorm:
    """An RMS norm over the channels. Its result has the channels last."""

    def __init__(self, weights: Weights, channels: int, axes: int = 3) -> None:
        self._gamma = weights.tensor("gamma", [channels, *[1] * axes]).reshape(channels)
        self._eps = 1e-24 / channels  # the original divides by a length of at least 1e-12

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(channels_last(x), self._gamma.shape, self._gamma, self._eps)


class Layer(Protocol):
    outputs: int

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor: ...


class ResidualBlock:
    def __init__(self, weights: Weights, names: Names, inputs: int) -> None:
        norm1, conv1, norm2, conv2 = (weights[name] for name in names.residual)
        self._norm1, self._conv1 = RmsNorm(norm1, inputs), CausalConv(conv1, inputs)
        self.outputs = outputs = self._conv1.outputs
        self._norm2, self._conv2 = RmsNorm(norm2, outputs), CausalConv(conv2, outputs, outputs)
        self._shortcut = (
            None if inputs == outputs else Conv(weights[names.shortcut], inputs, outputs, (1, 1, 1))
        )

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        y = self._conv1(ops.silu(self._norm1(x)), cache)
        y = self._conv2(ops.silu(self._norm2(y)), cache)
        return y + (self._shortcut(x) if self._shortcut else x)


class AttentionBlock:
    """Attends with one head over the pixels of each frame."""

    def __init__(self, weights: Weights, channels: int) -> None:
        self.outputs = channels
        self._norm = RmsNorm(weights["norm"], channels, axes=2)
        self._to_qkv = Conv(weights["to_qkv"], channels, 3 * channels, (1, 1))
        self._proj = Conv(weights["proj"], channels, channels, (1, 1))

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        _, channels, frames, height, width = x.shape
        qkv = channels_last(self._to_qkv(channels_first(self._norm(x))))
        q, k, v = qkv.reshape(frames, height * width, 3, channels).permute(2, 0, 1, 3)
        y = ops.scaled_dot_product_attention(q, k, v).reshape(1, frames, height, width, channels)
        return self._proj(channels_first(y)) + x


class Downsample:
    """Halves the height and width, and with a `time_conv` the frames after the first."""

    def __init__(self, weights: Weights, channels: int) -> None:
        self.outputs = channels
        self._conv = Conv(weights["resample.1"], channels, channels, (3, 3))
        in_time = weights["time_conv"]
        self.time_conv = Conv(in_time, channels, channels, (3, 1, 1)) if in_time.names() else None

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        x = ops.conv3d(ops.pad(x, (0, 1, 0, 1)), self._conv.weight, self._conv.bias, stride=(1, 2, 2))
        if self.time_conv is None:
            return x
        if cache.is_first_step:
            cache.keep(channels_last(x))
            return x
        frames = cache.preceded(channels_last(x))
        cache.keep(frames[:, -1:])
        return ops.conv3d(channels_first(frames), self.time_conv.weight, self.time_conv.bias, (2, 1, 1))


class Upsample:
    """Doubles the height and width, and with a `time_conv` the frames after the first."""

    def __init__(self, weights: Weights, channels: int) -> None:
        in_time = weights["time_conv"]
        self.time_conv = CausalConv(in_time, channels, 2 * channels, size=1) if in_time.names() else None
        self._conv = Conv(weights["resample.1"], channels, None, (3, 3))
        self.outputs = self._conv.outputs

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        _, channels, frames, height, width = x.shape
        if self.time_conv and cache.is_first_step:  # later frames see zeros in place of this one, too
            cache.keep(after_zeros(channels_last(x), 2)[:, :2])
        elif self.time_conv:
            pairs = channels_last(self.time_conv(channels_last(x), cache))
            pairs = pairs.reshape(frames, height, width, 2, channels).permute(0, 3, 1, 2, 4)
            x = channels_first(pairs.reshape(1, 2 * frames, height, width, channels))
        return self._conv(ops.interpolate(x, scale_factor=(1, 2, 2)))


class Stage:
    """Residual blocks and at most one resampler. In Wan 2.2 a shortcut without weights goes round them."""

    def __init__(self, weights: Weights, names: Names, inputs: int, is_down: bool, is_2_2: bool) -> None:
        self._layers: list[Layer] = []
        self.outputs, self.in_space, self.in_time = inputs, 1, 1
        for layer in layers_of(weights):
            if layer["resample"].names():
                resampler = Downsample(layer, self.outputs) if is_down else Upsample(layer, self.outputs)
                self.in_space, self.in_time = 2, 2 if resampler.time_conv else 1
                self._layers.append(resampler)
            else:
                self._layers.append(ResidualBlock(layer, names, self.outputs))
            self.outputs = self._layers[-1].outputs

        self._shortcut = None
        if is_2_2 and (is_down or self.in_space > 1):
            self._shortcut = self._averaged if is_down else self._duplicated
            coarse, fine = (self.outputs, inputs) if is_down else (inputs, self.outputs)
            if fine * self.in_time * self.in_space**2 % coarse:
                raise weights.error(
                    f"{weights.prefix[:-1]!r} cannot turn {inputs} channels into {self.outputs}"
                )

    def __call__(self, x: Tensor, cache: FrameCache) -> Tensor:
        y = x
        for layer in self._layers:
            y = layer(y, cache)
        return y + channels_first(self._shortcut(channels_last(x), cache)) if self._shortcut else y

    def _averaged(self, x: Tensor, cache: FrameCache) -> Tensor:
        """Moves each box of pixels into the channels, and takes the mean of neighbouring ones."""
        time, space = self.in_time, self.in_space
        x = after_zeros(x, -x.shape[1] % time)
        frames, height, width = x.shape[1] // time, x.shape[2] // space, x.shape[3] // space
        boxes = x.reshape(frames, time, height, space, width, space, -1).permute(0, 2, 4, 6, 1, 3, 5)
        return ops.mean(boxes.reshape(1, frames, height, width, self.outputs, -1), -1)

    def _duplicated(self, x: Tensor, cache: FrameCache) -> Tensor:
        """Repeats each channel, and spreads the channels over a box of pixels."""
        time, (_, frames, height, width, channels) = self.in_time, x.shape
        repeated = x[..., None].expand(*x.shape, self.outputs * time * 4 // channels)
        boxes = repeated.reshape(frames, height, width, self.outputs, time, 2, 2).permute(0, 4, 1, 5, 2, 6, 3)
        boxes = boxes[:, -1:] if cache.is_first_step else boxes
        return boxes.reshape(1, -1, 2 * height, 2 * width, self.outputs)
