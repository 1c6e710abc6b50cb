"""Converting decoded frames, by their colour tags, to the 8-bit BT.709 values that an SDR screen shows."""

import functools

import av
import numpy as np

# Code points of ITU-T H.273.
BT709, BT601, BT2020 = 1, 6, 9
PQ, HLG = 16, 18
_UNTAGGED = (0, 2, 3)  # matrix tags that say nothing of a YUV frame: RGB, unspecified and reserved
_CONSTANT_LUMINANCE = 10
_D65 = (0.3127, 0.3290)
_PRIMARIES = {
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    11: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # P3, for cinemas
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
WHITE_NITS = 203  # where ITU-R BT.2408 puts SDR white in an HDR picture
HLG_PEAK_NITS = 1000
GAMMA = 2.4  # the gamma of an SDR display, from ITU-R BT.1886
KNEE = 0.6  # HDR light below this share of white is kept as it is
_TOP = 2**16 - 1


def default_matrix(frame: av.VideoFrame) -> None:
    """Give an untagged frame the matrix that players assume: BT.709 from HD sizes up, and BT.601 below."""
    if frame.format.is_rgb or frame.format.has_palette:
        return
    if frame.colorspace == _CONSTANT_LUMINANCE:  # swscale lacks it; non-constant luminance is close
        frame.colorspace = BT2020
    elif frame.colorspace in _UNTAGGED:
        wide = frame.color_trc in (PQ, HLG) or frame.color_primaries == BT2020
        frame.colorspace = BT2020 if wide else BT709 if frame.width >= 1280 or frame.height > 576 else BT601


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (PQ, HLG) or (primaries != BT709 and primaries in _PRIMARIES)


def _to_xyz(primaries: int) -> np.ndarray:
    *corners, white = (np.array([x / y, 1, (1 - x - y) / y]) for x, y in (*_PRIMARIES[primaries], _D65))
    matrix = np.stack(corners, 1)
    return np.asarray(matrix * np.linalg.solve(matrix, white))


@functools.cache
def _linear_light(transfer: int) -> np.ndarray:
    """A lookup table from 16-bit codes to linear light, with white at 1; for HLG, scene light with its peak at 1."""
    code = np.linspace(0, 1, _TOP + 1)
    if transfer == PQ:
        root = code ** (32 / 2523)
        nits = 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        light = nits / WHITE_NITS
    elif transfer == HLG:
        light = np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = code**GAMMA
    return np.asarray(light, np.float32)


def to_sdr(codes: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Tone-map uint16 `[H, W, 3]` to uint8. HDR highlights roll off by their brightest channel, to keep their hue."""
    source = _to_xyz(primaries if primaries in _PRIMARIES else BT2020)
    light = _linear_light(transfer)[codes]
    if transfer == HLG:
        light *= (HLG_PEAK_NITS / WHITE_NITS * (light @ source[1].astype(np.float32)) ** 0.2)[..., None]
    light = np.maximum(light @ np.linalg.solve(_to_xyz(BT709), source).T.astype(np.float32), 0)
    if transfer in (PQ, HLG):
        peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], KNEE))
        over = (peak - KNEE) / (1 - KNEE)
        light *= ((KNEE + (1 - KNEE) * over / (1 + over)) / peak)[..., None]
    return np.asarray(255 * np.minimum(light, 1) ** (1 / GAMMA) + 0.5, np.uint8)
