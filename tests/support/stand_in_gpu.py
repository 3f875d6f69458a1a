"""A strict stand-in for a GPU, under which the CUDA back end runs with `device="cuda"`.

"Device" tensors live in host memory, and Triton's interpreter runs the kernels. But:

- Nothing runs until the host waits for it, copies included. So a result that is read too early, or
  a pinned buffer that is reused too early, gives wrong values. New memory is full of NaN.
- A graph records launches with the arguments that they had, runs none of them, and replays them.
  Its memory is scrambled whenever another graph of its pool runs. It holds no tensor alive.
- It raises where CUDA would: for host tensors among device tensors, and for a wait in a capture.
"""

import contextlib
import weakref
from collections import deque
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from triton.runtime.jit import KernelInterface

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_TAKES_HOST_INDEXES = {"index", "index_put_", "_index_put_impl_"}


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", "host")


def is_on_device(value):
    return isinstance(value, torch.Tensor) and place_of(value) == "device"


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class _Pointer:
    """What a graph keeps of a tensor."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._dtype = tensor.dtype

    def tensor(self):
        if (storage := self._storage()) is None:
            raise RuntimeError("a graph uses memory that has been freed")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class StandInGpu(contextlib.ExitStack):
    """With `runs=False` nothing is computed, so a model of any size can be launched."""

    def __init__(self, runs=True, multiprocessors=1, total_bytes=8 << 30):
        super().__init__()
        self.runs = runs
        self.total_bytes = self.free_bytes = total_bytes
        self.reserved_bytes = 0
        self.launches = []  # names of what the host has launched. A replay is "graph"
        self.replayed = []  # names of what graphs have launched
        self.waits = 0  # for a value, as opposed to an event
        self.on_kernel = lambda kernel, grid, arguments, keywords: None
        self.is_stuck = False  # no event is ever reached
        self._multiprocessors = multiprocessors
        self._queue = deque()
        self._finished = 0
        self._capturing = None
        self._is_beside = False  # on another stream, which is always waited for
        self._is_creating = False

    def __enter__(self):
        super().__enter__()
        gpu = self
        stream = SimpleNamespace(record_event=lambda: _Event(gpu))
        properties = SimpleNamespace(multi_processor_count=self._multiprocessors)
        replacements = {
            "CUDAGraph": lambda: _Graph(gpu),
            "graph": self._capture,
            "current_stream": lambda: stream,
            "Stream": lambda device: None,
            "stream": self._beside,
            "synchronize": self.finish,
            "get_device_name": lambda device: "stand-in",
            "get_device_properties": lambda: properties,
            "mem_get_info": lambda: (gpu.free_bytes, gpu.total_bytes),
            "memory_reserved": lambda: gpu.reserved_bytes,
            "max_memory_reserved": lambda: gpu.reserved_bytes,
            "cudart": lambda: SimpleNamespace(
                cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0
            ),
            **dict.fromkeys(
                ["set_device", "empty_cache", "reset_peak_memory_stats"], lambda *_: None
            ),
        }
        self.enter_context(mock.patch.multiple(torch.cuda, **replacements))
        self.enter_context(
            mock.patch.object(
                KernelInterface,
                "__getitem__",
                lambda kernel, grid: lambda *a, **k: gpu._launch_kernel(kernel, grid, a, k),
            )
        )
        self.enter_context(_Operations(self))
        self.enter_context(_Placement(self))
        return self

    def finish(self, until=None):
        """Run what has been queued, up to the given number of launches since the start."""
        if self._capturing:
            raise RuntimeError("the host waits for the device during a capture")
        with self.directly():
            while self._queue and (until is None or self._finished < until):
                self._finished += 1
                self._queue.popleft()()

    def wait_for_value(self):
        self.waits += 1
        self.finish()

    @contextlib.contextmanager
    def directly(self):
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
            yield

    def adopt(self, tensor, place="device", scramble=True):
        storage = tensor.untyped_storage()
        storage.place = place
        if self.runs and scramble:
            with self.directly():
                _as_bytes(storage).fill_(0xFF)
        if self._capturing and place == "device":
            self._capturing.memory.append(storage)
        return tensor

    def enqueue(self, name, function, arguments):
        if self._capturing:
            for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
                if place_of(tensor) != "device" and tensor.dim():
                    raise RuntimeError(f"{name} reads host memory during a capture")
            frozen = tree_map(lambda x: _Pointer(x) if is_on_device(x) else x, arguments)
            self._capturing.launches.append((name, function, frozen))
        elif self._is_beside:
            with self.directly():
                function(*arguments)
        else:
            self.launches.append(name)
            if self.runs:
                self._queue.append(lambda: function(*arguments))

    def copy(self, target, source, non_blocking):
        is_across = is_on_device(target) != is_on_device(source)
        self.enqueue("copy", torch.Tensor.copy_, (target, source))
        is_constant = is_on_device(target) and not source.dim()  # as in `x[0] = 1`
        if is_across and not (non_blocking or is_constant or self._is_beside):
            self.wait_for_value()
        return target

    def _launch_kernel(self, kernel, grid, arguments, keywords):
        with self.directly():
            for tensor in filter(torch.is_tensor, [*arguments, *keywords.values()]):
                assert is_on_device(tensor), f"{kernel.__name__} gets a host tensor"
                assert tensor.data_ptr() % 16 == 0 and tensor.is_contiguous(), kernel.__name__
            assert all(size <= 65535 for size in grid[1:])
            self.on_kernel(kernel, grid, arguments, keywords)

        def run(arguments, keywords):
            kernel.run(*arguments, grid=grid, warmup=False, **keywords)

        self.enqueue(kernel.__name__, run, (arguments, keywords))

    @contextlib.contextmanager
    def _capture(self, graph, pool=None):
        self.finish()
        graph.shared = [] if pool is None else pool
        graph.shared.append(graph.memory)
        self._capturing = graph
        try:
            yield
        finally:
            self._capturing = None

    @contextlib.contextmanager
    def _beside(self, stream):
        self._is_beside = True
        try:
            yield
        finally:
            self._is_beside = False


class _Event:
    def __init__(self, gpu):
        self._gpu = gpu
        self._place = gpu._finished + len(gpu._queue)
        self._was_asked = False

    def synchronize(self):
        self._gpu.finish(self._place)

    def query(self):
        """The device is never there when it is first asked."""
        if self._was_asked and not self._gpu.is_stuck:
            self.synchronize()
        self._was_asked = True
        return self._gpu._finished >= self._place and not self._gpu.is_stuck


class _Graph:
    def __init__(self, gpu):
        self._gpu = gpu
        self.launches = []
        self.memory = []
        self.shared = []  # the memory of each graph in its pool

    def pool(self):
        return self.shared

    def replay(self):
        self._gpu.replayed += [name for name, _, _ in self.launches]
        self._gpu.enqueue("graph", self._run, ())

    def _run(self):
        for memory in self.shared:
            for storage in memory:
                _as_bytes(storage).fill_(0xFF)
        for _, function, arguments in self.launches:
            function(*tree_map_only(_Pointer, _Pointer.tensor, arguments))


class _Placement(TorchFunctionMode):
    """Takes the calls that name a device, before torch would look for CUDA."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        gpu = self._gpu
        keywords = dict(keywords or {})
        tensor = arguments[0] if arguments else None
        if function is torch.Tensor.to:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments[1:], **keywords)
            if device:
                return self._move(tensor, device.type == "cuda", dtype, non_blocking)
        elif function is torch.Tensor.cpu:
            return self._move(tensor, False)
        elif is_on_device(tensor):
            if function == torch.Tensor.device.__get__:
                return torch.device("cuda:0")
            if function == torch.Tensor.is_cuda.__get__:
                return True
            if function is torch.Tensor.numpy:
                raise TypeError("a device tensor has no numpy array")
            if function is torch.Tensor.tolist:
                gpu.wait_for_value()
        if keywords.pop("pin_memory", False):
            return gpu.adopt(function(*arguments, **keywords), "pinned")
        if torch.device(keywords.get("device") or "cpu").type != "cuda":
            return function(*arguments, **keywords)
        keywords["device"] = "cpu"
        if function is torch.tensor:
            return self._move(function(*arguments, **keywords), True)
        gpu._is_creating = True
        try:
            return function(*arguments, **keywords)
        finally:
            gpu._is_creating = False

    def _move(self, tensor, to_device, dtype=None, non_blocking=False):
        if to_device == is_on_device(tensor):
            return tensor.to(dtype or tensor.dtype)
        target = torch.empty(tensor.shape, dtype=dtype or tensor.dtype)
        self._gpu.adopt(target, "device" if to_device else "pinned")
        return self._gpu.copy(target, tensor, non_blocking)


class _Operations(TorchDispatchMode):
    """Queues torch's operations on device tensors."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        gpu = self._gpu
        keywords = keywords or {}
        name = operation.overloadpacket.__name__
        tensors = list(filter(torch.is_tensor, tree_leaves((arguments, keywords))))
        if not gpu._is_creating and not any(map(is_on_device, tensors)):
            return operation(*arguments, **keywords)
        if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operation._op_dk(
                    torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords
                )
        if operation.is_view or name == "_unsafe_view":
            return operation(*arguments, **keywords)
        if name in _ALLOCATIONS:
            return gpu.adopt(operation(*arguments, **keywords))
        if name == "copy_":
            return gpu.copy(*arguments[:2], bool(arguments[2:] and arguments[2]))
        on_host = [each for each in tensors if each.dim() and not is_on_device(each)]
        if on_host and not (name in _TAKES_HOST_INDEXES and is_on_device(arguments[0])):
            raise RuntimeError(f"{name} gets tensors of both the host and the device")
        if on_host:
            gpu.wait_for_value()
        if operation._schema.is_mutable:
            gpu.enqueue(name, lambda a, k: operation(*a, **k), (arguments, keywords))
            return arguments[0]
        return self._launch(name, operation, arguments, keywords)

    def _launch(self, name, operation, arguments, keywords):
        gpu = self._gpu
        shapes = tree_map(lambda x: x.to("meta") if is_on_device(x) else x, (arguments, keywords))
        if "device" in keywords:
            shapes[1]["device"] = "meta"
        try:
            outputs = operation(*shapes[0], **shapes[1])
        except (NotImplementedError, RuntimeError):  # its result's shape depends on the values
            gpu.wait_for_value()
            outputs = operation(*arguments, **keywords)
            return tree_map_only(torch.Tensor, lambda x: gpu.adopt(x, scramble=False), outputs)
        outputs = tree_map_only(
            torch.Tensor, lambda x: gpu.adopt(torch.empty_like(x, device="cpu")), outputs
        )

        def run(arguments, keywords, outputs):
            results = operation(*arguments, **keywords)
            for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                output.copy_(result)

        gpu.enqueue(name, run, (arguments, keywords, outputs))
        return outputs
