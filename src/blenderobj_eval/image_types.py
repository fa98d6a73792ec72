"""Define the type aliases of images that every package shares."""

import numpy as np
from numpy.typing import NDArray

ImageSize = tuple[int, int]  # width, height
Mask = NDArray[np.bool_]
