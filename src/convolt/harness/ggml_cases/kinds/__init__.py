"""Lists every op's case class. An op with two forms of case string has two."""

from convolt.harness.ggml_cases.case import Case
from convolt.harness.ggml_cases.kinds.convolution import Conv2d, Conv2dDepthwise, Conv3d
from convolt.harness.ggml_cases.kinds.copy import Cpy
from convolt.harness.ggml_cases.kinds.im2col import Im2Col, Im2Col3d
from convolt.harness.ggml_cases.kinds.matrix import GetRows, MulMat
from convolt.harness.ggml_cases.kinds.spatial import PadAfter, PadAround, Pool2d, UpscaleBy, UpscaleTo
from convolt.harness.ggml_cases.kinds.transposed import ConvTranspose1d, ConvTranspose2d

KINDS: tuple[type[Case], ...] = (
    Conv2d,
    Conv2dDepthwise,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    Im2Col,
    Im2Col3d,
    Pool2d,
    PadAfter,
    PadAround,
    UpscaleBy,
    UpscaleTo,
    MulMat,
    GetRows,
    Cpy,
)

OPS = tuple(dict.fromkeys(kind.op for kind in KINDS))
