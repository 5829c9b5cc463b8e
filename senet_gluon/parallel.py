"""Thread pool mapping. Pillow and NumPy release the GIL, so no processes are needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def ordered_map[T, R](function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`map` on threads, never more than a few items ahead. With 0 workers it is plain `map`."""
    if not workers:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
