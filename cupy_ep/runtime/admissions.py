"""Hands NVSHMEM's state to the kernels that were linked with its device library."""

import re

from ..errors import Error
from ..plan.builds import QUIET
from ..plan.kernels import Kernel
from . import captures
from .compiler import cached_cubin
from .devices import Gpu
from .libraries import checked, driver, nvshmem

_STATE_VARIABLE = re.compile(rb"\0(nvshmemi_\w*state\w*_d)(?=\0)")


class Admissions:
    """NVSHMEM admits a module by synchronizing the GPU, which would end a capture. A kernel that is
    first needed in one borrows the state of QUIET, which a group with a network admits beforehand.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._admitted: set[Kernel] = set()
        self._borrowers: set[Kernel] = set()

    def admit(self, kernel: Kernel) -> None:
        if kernel in self._admitted:
            return
        if captures.is_capturing(self._gpu.index) or captures.open_captures():
            self._borrow(kernel)
        elif code := nvshmem.cumodule_init(self._gpu.module_of(kernel)):
            raise Error(f"NVSHMEM refuses a kernel linked with it (status {code})")
        else:
            self._admitted.add(kernel)

    def settle(self) -> None:
        """Before the heap grows, which changes the state in admitted modules alone."""
        for kernel in [*self._borrowers]:
            self.admit(kernel)

    def revoke(self) -> None:
        """Before NVSHMEM ends."""
        self._borrowers.clear()
        while self._admitted:
            nvshmem.cumodule_finalize(self._gpu.module_of(self._admitted.pop()))

    def _borrow(self, kernel: Kernel) -> None:
        if kernel in self._borrowers:
            return
        modules = [self._gpu.module_of(one) for one in (kernel, QUIET)]
        for name in set(_STATE_VARIABLE.findall(cached_cubin(kernel, self._gpu.architecture))):
            (target, nbytes), (source, _) = (
                checked(driver.cuModuleGetGlobal(module, name)) for module in modules
            )
            self._gpu.copy(int(target), int(source), nbytes)
        self._borrowers.add(kernel)
