"""Decodes uploaded images on worker threads, in bounded memory."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from retrieval_jax.base.machine import get_usable_core_count
from retrieval_jax.base.process import release_memory
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.images import estimate_decoding_cost

MAX_FULL_DECODE_PIXELS = 64_000_000  # For an image that cannot be downscaled while it is decoded.


class DecoderPool:
    """Decodes small images in parallel, and large ones serially on one thread."""

    def __init__(self) -> None:
        self._small_image_threads = ThreadPoolExecutor(get_usable_core_count())
        self._large_image_thread = ThreadPoolExecutor(1)

    async def run_decoder[T](
        self, read_bytes: Callable[[], bytes], decode: Callable[[], T], is_large: bool = False
    ) -> T:
        """Runs `decode` on a thread that suits the size of the image that `read_bytes` returns.

        With `is_large`, it is treated as a large image, for a `decode` that downscales it less.
        """

        def decode_if_small() -> tuple[T] | None:
            has_large_size, pixel_count = estimate_decoding_cost(read_bytes())
            if pixel_count > MAX_FULL_DECODE_PIXELS:
                raise ImageDecodeError(
                    f"in its format or shape it may have {MAX_FULL_DECODE_PIXELS:,} pixels; "
                    "shrink it"
                )
            return None if is_large or has_large_size else (decode(),)

        def decode_large_image() -> T:
            try:
                return decode()
            finally:
                release_memory()  # Otherwise the heap fragments, and grows with each image.

        loop = asyncio.get_running_loop()
        if result := await loop.run_in_executor(self._small_image_threads, decode_if_small):
            return result[0]
        return await loop.run_in_executor(self._large_image_thread, decode_large_image)
