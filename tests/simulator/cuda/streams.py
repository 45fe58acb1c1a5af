"""Streams, events and graphs, with CUDA's rules for stream 0 and for captures."""

import contextlib
import threading

from . import tasks
from .tasks import DEVICES, CudaError, Task

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def own(name, default=None):
    """A setting of the calling thread."""
    return vars(tasks.gpus.thread).setdefault(name, default)


@contextlib.contextmanager
def setting(name, value):
    settings = vars(tasks.gpus.thread)
    outer = {name: settings[name]} if name in settings else {}
    settings[name] = value
    try:
        yield
    finally:
        del settings[name]
        settings |= outer


def current_stream(device_id=-1):
    return own("streams", {}).get(own("device", 0) if device_id < 0 else device_id, Stream.null)


def require_safe(call):
    """For the calls that end a strict capture of any stream."""
    for capture in tasks.gpus.captures if own("mode", GLOBAL) != RELAXED else ():
        is_own = capture.thread is threading.current_thread()
        if capture.mode == GLOBAL or (capture.mode == THREAD_LOCAL and is_own):
            capture.fail(f"{call} is not permitted when a stream is capturing")


def synchronize():
    for capture in tasks.gpus.captures:
        capture.fail("the device was synchronized while a stream is capturing")
    tasks.gpus.wait(tasks.gpus.pending())


class Capture:
    def __init__(self, origin, mode):
        self.origin, self.mode, self.thread = origin, mode, threading.current_thread()
        self.nodes, self.has_failed = [], False

    def fail(self, reason):
        self.has_failed = True
        raise CudaError(reason)


class Queue:
    """What CUDA knows of a stream. `last` has the tasks that its next one follows."""

    def __init__(self, device, is_non_blocking):
        self.device, self.is_non_blocking = device, is_non_blocking
        self.last, self.capture, self._last_before_capture = [], None, []
        tasks.gpus.streams.append(self)

    @staticmethod
    def at(pointer):
        """The first few are each GPU's stream 0."""
        return tasks.gpus.streams[own("device", 0) if pointer < 2 else pointer // 16]

    def enqueue(self, work, after=(), keeps=None):
        with tasks.gpus.lock:
            if self.device != own("device", 0) and isinstance(work, tasks.Kernel):
                raise CudaError("a kernel was launched on a stream of another GPU")
            task = Task(work, [*self.last, *after], keeps)
            if self.capture:
                self.capture.nodes.append(task)
            else:
                task.after += self.implied()
                tasks.gpus.submit(task)
            self.last = [task]
        return task

    def implied(self, fails_captures=True):
        """The tasks that it follows because stream 0 and blocking streams take turns."""
        null, others = tasks.gpus.streams[self.device], tasks.gpus.streams[DEVICES:]
        if self is not null:
            return [] if self.is_non_blocking else null.last
        blocking = [one for one in others if one.device == self.device and not one.is_non_blocking]
        for queue in blocking:
            if queue.capture and fails_captures:
                queue.capture.fail("stream 0 would depend on a blocking stream that is capturing")
        return [task for queue in blocking if not queue.capture for task in queue.last]

    def wait_for(self, event):
        if event.capture and not self.capture and event.capture in tasks.gpus.captures:
            if self in tasks.gpus.streams[:DEVICES]:
                event.capture.fail("stream 0 cannot join a capture")
            self.join(event.capture)
        if event.last and event.capture is not self.capture:
            (self.capture or event.capture).fail("a dependency crosses the edge of a capture")
        self.enqueue(None, event.last)

    def join(self, capture):
        self.capture, self._last_before_capture, self.last = capture, self.last, []

    def leave(self):
        self.capture, self.last = None, self._last_before_capture

    def synchronize(self):
        if self.capture:
            self.capture.fail("a capturing stream was synchronized")
        require_safe("a stream's synchronization")
        tasks.gpus.wait([self.enqueue(None)])


class Stream:
    stream_id = 1  # As one of PyTorch's pool.

    def __init__(self, null=False, non_blocking=False, priority=0):
        self.ptr, self.device_id = 0, -1
        if not null:
            self.device_id = own("device", 0)
            self.ptr = 16 * tasks.gpus.streams.index(Queue(self.device_id, non_blocking))

    @classmethod
    def from_external(cls, foreign):
        stream = cls(null=True)
        stream.ptr = foreign.__cuda_stream__()[1]
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    @property
    def queue(self):
        return Queue.at(self.ptr)

    @property
    def is_non_blocking(self):
        return self.queue.is_non_blocking

    def use(self):
        own("streams", {})[own("device", 0)] = self

    def __enter__(self):
        own("entered", [Stream.null]).append(self)
        self.use()
        return self

    def __exit__(self, *exception):
        # As in CuPy, which forgets a stream that `use` made current.
        own("entered").pop()
        own("entered")[-1].use()

    def synchronize(self):
        self.queue.synchronize()

    def wait_event(self, event):
        self.queue.wait_for(event)

    def is_capturing(self):
        return self.queue.capture is not None

    def begin_capture(self, mode=RELAXED):
        if not self.ptr or self.queue.capture:
            raise CudaError("this stream cannot begin a capture")
        self.queue.join(Capture(self.queue, mode))
        tasks.gpus.captures.append(self.queue.capture)

    def end_capture(self):
        if (capture := self.queue.capture) is None or capture.origin is not self.queue:
            raise CudaError("this stream has begun no capture")
        is_joined = {node for node in capture.nodes if node.work} <= tasks.with_ancestors(
            self.queue.last
        )
        tasks.gpus.captures.remove(capture)
        for queue in tasks.gpus.streams:
            if queue.capture is capture:
                queue.leave()
        if capture.has_failed or not is_joined:
            raise CudaError("the capture was invalidated, or has work that was not joined")
        return Graph(capture)


Stream.null = Stream(null=True)


class ExternalStream(Stream):
    pass


class Event:
    def __init__(self, disable_timing=False):
        self.ptr, self.last, self.capture = self, [], None

    def record(self, stream=None):
        self.record_on((stream or current_stream()).queue)

    def record_on(self, queue):
        self.last, self.capture = [queue.enqueue(None)], queue.capture

    @property
    def done(self):
        self._require_eager()
        return tasks.gpus.poll(self.last)

    def synchronize(self):
        self._require_eager()
        tasks.gpus.wait(self.last)

    def _require_eager(self):
        if self.capture:
            self.capture.fail("the host asked about a captured event")
        require_safe("a query of an event")


class Graph:
    """Its user objects live until it and its launches are gone."""

    def __init__(self, capture):
        self._nodes, self._device = capture.nodes, capture.origin.device
        self._lifetime = vars(capture).pop("lifetime", None)
        self._last = []

    def __del__(self):
        if tasks.gpus:
            with contextlib.suppress(CudaError):
                require_safe("destroying a graph")

    def launch(self, stream=None):
        queue = (stream or current_stream()).queue
        if queue.capture:
            queue.capture.fail("a graph was launched into a capture")
        if queue.device != self._device:
            raise CudaError("a graph was launched on a stream of another GPU")
        start, copies = queue.enqueue(None, self._last), {}
        for node in self._nodes:
            copies[node] = Task(node.work, [start, *(copies[one] for one in node.after)])
            tasks.gpus.submit(copies[node])
        self._last = [queue.enqueue(None, copies.values(), keeps=self._lifetime)]
