"""Writing a file without ever leaving half of one."""

import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replace_safely(path: str | os.PathLike[str] | io.BufferedIOBase, suffix: str = "") -> Iterator[Any]:
    """
    Open a file that takes the place of ``path`` once it is complete. On any failure ``path`` stays as it was.

    :param path: As in SB3 it may be an open file, which is handed on as it is
    :param suffix: Added to a path that has none
    """
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    target = Path(path if Path(path).suffix else f"{Path(path)}{suffix}").resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb", buffering=1 << 20) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
