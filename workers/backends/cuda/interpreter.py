"""Mends Triton 3.6's interpreter, which is how this back end is tested where there is no GPU."""

from typing import Any

import triton


def mend_interpreter() -> None:
    """It calls `int` on an array of one element to run a loop, which numpy refuses since 2.4."""
    if not (triton.__version__.startswith("3.6.") and triton.knobs.runtime.interpret):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend
