"""Style transfer onto (B, C, H, W) images in [0, 1] from references of the other domain."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ddb.core.input_bands import InputBands, count_color_channels

StyleTransfer = Callable[[Tensor, Tensor], Tensor]

RGB_TO_LMS = np.array(
    [[0.3811, 0.5783, 0.0402], [0.1967, 0.7244, 0.0782], [0.0241, 0.1288, 0.8444]]
)
LOG_LMS_TO_LAB = np.array([[1, 1, 1], [1, 1, -2], [1, -1, 0]]) / np.sqrt([[3], [6], [2]])
MIN_INTENSITY = 1 / 255  # lower bound before the logarithm

_TO_LMS, _FROM_LMS = RGB_TO_LMS.tolist(), np.linalg.inv(RGB_TO_LMS).tolist()
_TO_LAB, _FROM_LAB = LOG_LMS_TO_LAB.tolist(), LOG_LMS_TO_LAB.T.tolist()


def apply_fda(images: Tensor, references: Tensor, beta: float) -> Tensor:
    """Fourier domain adaptation: copy the references' low-frequency amplitudes."""
    height, width = images.shape[-2:]
    radius = int(beta * min(height, width))
    rows = torch.arange(height, device=images.device)[:, None]
    columns = torch.arange(width // 2 + 1, device=images.device)
    is_low = (torch.minimum(rows, height - rows) <= radius) & (columns <= radius)
    spectrum = torch.fft.rfft2(images)
    amplitude = torch.where(is_low, torch.fft.rfft2(references).abs(), spectrum.abs())
    return torch.fft.irfft2(torch.polar(amplitude, spectrum.angle()), (height, width)).clamp(0, 1)


def apply_reinhard(images: Tensor, references: Tensor, bands: InputBands | None = None) -> Tensor:
    """Reinhard color transfer: match the references' mean and std in lαβ and each other band."""
    color_count, parts = count_color_channels(bands), []
    if color_count:
        parts.append(_transfer_colors(images[:, :color_count], references[:, :color_count]))
    if images.shape[1] > color_count:
        parts.append(_match_moments(images[:, color_count:], references[:, color_count:]))
    return torch.cat(parts, 1).clamp(0, 1)


def _match_moments(maps: Tensor, references: Tensor) -> Tensor:
    std, mean = torch.std_mean(maps, (2, 3), keepdim=True)
    reference_std, reference_mean = torch.std_mean(references, (2, 3), keepdim=True)
    # In a grayscale image the std of α and β is only rounding error, which must not be amplified.
    return (maps - mean) * (reference_std / std.clamp(min=1e-3)) + reference_mean


def _transfer_colors(images: Tensor, references: Tensor) -> Tensor:
    lab, reference_lab = (
        _apply_color_matrix(
            _apply_color_matrix(rgb, _TO_LMS).clamp(min=MIN_INTENSITY).log10(), _TO_LAB
        )
        for rgb in (images, references)
    )
    matched = _match_moments(lab, reference_lab)
    return _apply_color_matrix(
        10 ** _apply_color_matrix(matched, _FROM_LAB).clamp(max=10), _FROM_LMS
    )


def _apply_color_matrix(images: Tensor, matrix: list[list[float]]) -> Tensor:
    """`matrix` holds floats, because a constant tensor would be uploaded in every step."""
    first, second, third = images.unbind(1)
    return torch.stack([a * first + b * second + c * third for a, b, c in matrix], 1)
