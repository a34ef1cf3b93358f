"""How many threads torch should use."""

import torch as th

#: Up to this many parameters, and with no convolution, a second thread costs more than it saves.
SMALL_MODEL = 2_000_000


def is_small(networks: th.nn.Module) -> bool:
    """Whether the networks are too small to gain from more than one thread."""
    convolutional = any(isinstance(module, th.nn.Conv2d) for module in networks.modules())
    return not convolutional and sum(parameter.numel() for parameter in networks.parameters()) <= SMALL_MODEL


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
