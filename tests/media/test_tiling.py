import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import uniform

from convolt.media.tiling import Geometry, Tiling


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (63, 65), (129, 200)])
def test_the_identity_gives_back_grey_and_a_ramp(height, width, dtype):
    tiling = Tiling(height, width, 64, Geometry(scale=1, halo=0, fade=16))
    for pixels in np.full((height, width, 3), 128), np.indices((height, width, 3)).sum(0) % 256:
        np.testing.assert_array_equal(tiling.apply(lambda window: window, pixels.astype(dtype)), pixels)


def test_three_convolutions_with_a_halo_of_three_equal_the_untiled_run():
    def convolve(pixels):
        x = torch.tensor(pixels).permute(2, 0, 1)
        for seed in range(3):
            x = torch.conv2d(x, torch.tensor(uniform(3, 3, 3, 3, seed=seed)), padding=1).tanh()
        return x.permute(1, 2, 0).numpy()

    pixels = uniform(129, 200, 3)

    def error(tile, halo):
        return np.abs(
            Tiling(129, 200, tile, Geometry(1, halo)).apply(convolve, pixels) - convolve(pixels)
        ).max()

    assert max(error(64, halo=3), error(25, halo=3)) < 1e-5 < 0.1 < error(25, halo=2)


def test_pictures_of_all_sizes_share_a_few_sizes_of_window():
    sizes = {Tiling(1, width, 256, Geometry(4, 24, 16)).window_size for width in range(321, 6000)}
    assert len(sizes) <= 8


def test_tiles_that_disagree_are_faded_without_a_step():
    levels = iter([0.0, 1.0, 1.0, 0.0])
    tiling = Tiling(100, 100, 50, Geometry(scale=2, halo=4, fade=16))
    result = tiling.apply(
        lambda w: np.full((2 * len(w), 2 * len(w), 1), next(levels)), np.zeros((100, 100, 1))
    )
    assert (result.min(), result.max()) == (0, 1)
    assert max(np.abs(np.diff(result, axis=axis)).max() for axis in (0, 1)) < 1 / 32


@given(
    st.integers(1, 70),
    st.integers(1, 40),
    st.builds(
        Geometry,
        st.integers(1, 3),
        st.integers(0, 9),
        st.integers(0, 9),
        st.sampled_from([1, 2, 4]),
        st.just(()),
    ),
)
def test_windows_are_equal_aligned_and_cover_the_picture(width, tile, geometry):
    def repeat(window):
        shapes.add(window.shape)
        return window.repeat(geometry.scale, 0).repeat(geometry.scale, 1)

    shapes, pixels, tiling = set(), uniform(5, width, 1), Tiling(5, width, tile, geometry)
    result = tiling.apply(repeat, pixels)
    assert len(shapes) == 1
    np.testing.assert_array_equal(result, repeat(pixels))
    end = tiling.columns[-1].window.stop
    for window, kept in tiling.columns:
        assert window.start % geometry.multiple == len(window) % geometry.multiple == 0
        assert len(window) < tile + 2 * (geometry.halo + geometry.multiple) + geometry.fade
        assert kept.start == 0 or kept.start - window.start >= geometry.halo
        assert kept.stop == end or window.stop - kept.stop >= geometry.halo


@given(
    st.integers(1, 70), st.integers(1, 70), st.integers(0, 40), st.integers(0, 16), st.sampled_from([1, 2, 8])
)
def test_a_function_with_fixed_windows_gets_only_those(height, width, halo, fade, multiple):
    def doubled(window):
        assert window.shape[:2] in geometry.windows
        return window.repeat(2, 0).repeat(2, 1)

    geometry, pixels = (
        Geometry(2, halo, fade, multiple, ((8, 8), (16, 24), (48, 48))),
        uniform(height, width, 1),
    )
    result = Tiling(height, width, 64, geometry).apply(doubled, pixels)
    np.testing.assert_array_equal(result, pixels.repeat(2, 0).repeat(2, 1))
