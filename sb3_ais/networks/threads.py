"""Keep torch's thread pool away from models that it slows down."""

import torch as th


class FewThreads:
    """
    A context in which torch uses one thread, if the model is small. The caller's setting is restored.

    :param small: Whether the model is too small to gain from more
    """

    def __init__(self, small: bool):
        self.threads = th.get_num_threads() if small else 1

    def __enter__(self) -> None:
        if self.threads > 1:
            th.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        if self.threads > 1:
            th.set_num_threads(self.threads)
