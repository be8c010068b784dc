"""A CUDA device for the benchmarks' Python code, on any machine. Tensors stay on the CPU.

`torch.cuda` is replaced by mocks with the real signatures. Graphs behave as CUDA's do: capture has
no effect on memory, and a replay repeats the recorded ops on the recorded tensors without Python.
"""

import sys
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import create_autospec, patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import talu_cuda

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
MILLISECONDS_PER_REPLAY = 0.25


def _get_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _redirect_device(value):
    return CPU if isinstance(value, torch.device) and value.type == "cuda" else value


class _RedirectToCpu(TorchFunctionMode):
    """Allocates on the CPU, but reports the GPU as a tensor's device to `benchmarks`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__:
            is_benchmark = sys._getframe(1).f_globals["__name__"].startswith("benchmarks.")
            return CUDA if is_benchmark else function(*args)
        kwargs = {key: _redirect_device(value) for key, value in (kwargs or {}).items()}
        return function(*map(_redirect_device, args), **kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.initial_contents = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "host read during capture"
        for tensor in _get_tensors((args, kwargs)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.initial_contents:
                self.initial_contents[storage.data_ptr()] = (storage, storage.clone())
        result = op(*args, **(kwargs or {}))
        if op.namespace != "profiler":
            # Aliases, since a reference to a gradient would make autograd copy it.
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.calls.append((op, *call))
        return result


class _ModuleOverlay:
    def __init__(self, module, **overrides):
        self._module = module
        vars(self).update(overrides)

    def __getattr__(self, name):
        return getattr(self._module, name)


class MockCuda(ExitStack):
    def __init__(self):
        super().__init__()
        self.graphs, self.replay_count = [], 0
        self._default_stream = self._make_instance(torch.cuda.Stream)
        self._current_stream, self._recorder = self._default_stream, None
        properties = SimpleNamespace(L2_cache_size=2**20, total_memory=2**30, uuid="0")
        memory_stats = {"requested_bytes.all.current": 1000, "requested_bytes.all.peak": 5000}
        behaviours = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "set_device": lambda *_: None,
            "device": lambda _: nullcontext(),
            "get_device_name": lambda *_: "Mock GPU",
            "get_device_capability": lambda *_: (9, 0),
            "get_device_properties": lambda *_: properties,
            "memory_stats": lambda *_: memory_stats,
            "memory_reserved": lambda *_: 2**30,
            "reset_peak_memory_stats": lambda *_: None,
            "empty_cache": self._assert_not_capturing,
            "synchronize": self._assert_not_capturing,
            "graph_pool_handle": lambda: (0, 1),
            "current_stream": lambda *_: self._current_stream,
            "stream": self._use_stream,
            "graph": self._capture,
            "Stream": lambda *_: self._make_instance(torch.cuda.Stream),
            "Event": self._make_event,
            "CUDAGraph": self._make_graph,
        }
        mocks = {
            name: create_autospec(getattr(torch.cuda, name), side_effect=behaviour)
            for name, behaviour in behaviours.items()
            if name not in ("Stream", "Event", "CUDAGraph")  # These take arguments in __new__.
        }
        self.torch_module = _ModuleOverlay(
            torch,
            cuda=SimpleNamespace(**behaviours | mocks),
            Generator=lambda *_: torch.Generator(),
            autocast=lambda _, *args, **kwargs: torch.autocast("cpu", *args, **kwargs),
        )

    def __enter__(self):
        self.enter_context(patch.object(talu_cuda, "backend", lambda _: "native"))
        self.enter_context(_RedirectToCpu())
        return self

    def _assert_not_capturing(self, *_):
        assert self._recorder is None, "synchronization during capture"

    def _make_instance(self, cls, **methods):
        """An object with the given methods of `cls`, or a stream's, under their real signatures."""
        methods = methods or {"synchronize": self._assert_not_capturing, "wait_stream": id}
        return SimpleNamespace(
            **{
                name: create_autospec(partial(getattr(cls, name), None), side_effect=method)
                for name, method in methods.items()
            }
        )

    @contextmanager
    def _use_stream(self, stream):
        with patch.object(self, "_current_stream", stream):
            yield

    @contextmanager
    def _capture(self, graph, *, stream):
        with self._use_stream(stream):
            graph.capture_begin()
            try:
                yield
            finally:
                graph.capture_end()

    def _make_event(self, *, enable_timing):
        assert enable_timing
        event = SimpleNamespace(synchronize=self._assert_not_capturing)
        event.record = lambda: setattr(event, "time", self.replay_count * MILLISECONDS_PER_REPLAY)
        event.elapsed_time = lambda end_event: end_event.time - event.time
        return event

    def _make_graph(self):
        recorder = _Recorder()

        def begin_capture(pool=None):
            assert self._current_stream is not self._default_stream, "capture on the default stream"
            self._assert_not_capturing()
            self._recorder = recorder.__enter__()

        def end_capture():
            recorder.__exit__(None, None, None)
            self._recorder = None
            for storage, content in recorder.initial_contents.values():
                storage.copy_(content)

        @torch.no_grad()
        def replay():
            assert recorder.calls, "replay of an empty graph"
            self.replay_count += 1
            for op, args, kwargs, result in recorder.calls:
                new_result = op(*args, **kwargs)
                for old, new in zip(_get_tensors(result), _get_tensors(new_result), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.untyped_storage().copy_(new.untyped_storage())

        graph = self._make_instance(
            torch.cuda.CUDAGraph,
            capture_begin=begin_capture,
            capture_end=end_capture,
            replay=replay,
            reset=recorder.calls.clear,
        )
        self.graphs.append(graph)
        return graph
