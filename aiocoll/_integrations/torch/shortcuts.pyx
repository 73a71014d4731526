"""torch's synchronous calls on one plain CPU tensor, by the blocking context's shortcut.

Each function takes a group or a backend and the arguments of its method, and returns a work. It returns
None if it has started nothing, and the call must then go the long way. That way leaves the plan that the next
call finds here, so each function must call the context just as its namesake in `collectives` does.
"""

from datetime import timedelta
from functools import update_wrapper

cimport cython
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.ref cimport PyObject

from aiocoll._engine.entry cimport Entry
from aiocoll._engine.method cimport Method, PyObject_Vectorcall, PyVectorcall_NARGS, enable_vectorcall
from aiocoll._engine.operation cimport Operation
from aiocoll.blocking._shortcut cimport hand_over, run_briefly
from aiocoll_transports.protocol.matching.ledger cimport Ledger

import torch
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from aiocoll._context import Context
from aiocoll._integrations.torch.observers import dispatch_modes, is_profiled
from aiocoll._integrations.torch.request import OPS
from aiocoll._integrations.torch.work import Work
from aiocoll.blocking._pending import Pending


cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)
    PyObject* PyEval_GetGlobals()


cdef dict TORCHS_GLOBALS = vars(distributed_c10d)
cdef object Backend = c10d.Backend, registers_works = c10d._allow_inflight_collective_as_graph_input


@cython.final
cdef class WithShortcut(Method):
    """A method of the group that tries `shortcut` before `function`.

    What a shortcut returns will do for torch's own functions, which only wait for it, but not for C++.
    A backend answers through C++, which takes None for a call that has succeeded, unless it keeps works.
    """

    cdef object shortcut

    def __init__(self, function, shortcut):
        self.function, self.vectorcall, self.shortcut = function, enter, shortcut
        update_wrapper(self, function)


enable_vectorcall(WithShortcut, WithShortcut.__new__(WithShortcut))


cdef object enter(object method, PyObject* const* args, size_t flagged_count, PyObject* names):
    cdef Py_ssize_t count = PyVectorcall_NARGS(flagged_count), index
    cdef Py_ssize_t end = count + (0 if names == NULL else len(<tuple>names))
    if count and PyEval_GetGlobals() == <PyObject*>TORCHS_GLOBALS:
        values = [<object>args[index] for index in range(1, end)]
        if (work := (<WithShortcut>method).shortcut(<object>args[0], values)) is not None:
            if type(work) is FinishedWork and PyObject_TypeCheck(<object>args[0], <PyTypeObject*>Backend):
                return (<FinishedWork>work).real() if registers_works() else None
            return work
    return PyObject_Vectorcall((<WithShortcut>method).function, args, count, names)


cdef Entry flat(Entry entry):
    """torch pairs tensors by length, not by shape."""
    return entry.flattening()


cdef Entry ALLGATHER = flat(Context.allgather)
cdef Entry ALLREDUCE = flat(Context.allreduce)
cdef Entry BARRIER = flat(Context.barrier)
cdef Entry BROADCAST = flat(Context.broadcast), REDUCE = flat(Context.reduce)
cdef Entry REDUCE_SCATTER = flat(Context.reduce_scatter)

cdef object Tensor = torch.Tensor, NO_TIME = timedelta()
# A ReduceOp's hash is the number of its kind, and the quickest way to learn that.
cdef dict UNSCALED_OPS = {kind.value: op for kind, op in OPS.items() if kind.name != "PREMUL_SUM"}
if any([hash(c10d.ReduceOp(kind)) != kind.value for kind in OPS if kind.value in UNSCALED_OPS]):
    UNSCALED_OPS.clear()


def allreduce(group, list args):
    if is_synchronous(args, 1, c10d.AllreduceOptions) and is_single(args[0]):
        tensors, options = args
        if op := op_of(options):
            return run(group, options, ALLREDUCE, (tensors[0], op), (), tensors)


def reduce(group, list args):
    if is_synchronous(args, 1, c10d.ReduceOptions) and is_single(args[0]):
        tensors, options = args
        if op := op_of(options):
            return run(group, options, REDUCE, (tensors[0], options.rootRank, op), (), tensors)


def broadcast(group, list args):
    if is_synchronous(args, 1, c10d.BroadcastOptions) and is_single(args[0]):
        tensors, options = args
        if not options.rootTensor:
            return run(group, options, BROADCAST, (tensors[0], options.rootRank), (), tensors)


def barrier(group, list args):
    if is_synchronous(args, 0, c10d.BarrierOptions):
        return run(group, args[0], BARRIER, (), (), [])


def all_gather_single(group, list args):
    if is_synchronous(args, 2, c10d.AllgatherOptions):
        output, tensor, options = args
        return run(group, options, ALLGATHER, (tensor, output), ("out",), [output])


def reduce_scatter_single(group, list args):
    if is_synchronous(args, 2, c10d.ReduceScatterOptions):
        output, tensor, options = args
        # The context would take uneven pieces too.
        if isinstance(tensor, Tensor) and not tensor.numel() % group._size and (op := op_of(options)):
            return run(group, options, REDUCE_SCATTER, (tensor, op, output), ("out",), [output])


cdef bint is_synchronous(list args, Py_ssize_t operands, options_type) except -1:
    return len(args) == operands + 1 and type(args[operands]) is options_type and not args[operands].asyncOp


cdef inline bint is_single(tensors) noexcept:
    return type(tensors) is list and len(<list>tensors) == 1


cdef object op_of(options):
    return UNSCALED_OPS.get(hash(options.reduceOp))


cdef object run(group, options, Entry entry, tuple args, tuple names, list outputs):
    """The last of `args` are those with `names`."""
    if is_profiled() or dispatch_modes():
        return None
    cdef Py_ssize_t count = len(args) - len(names)
    limit, blocking = options.timeout, group._blocking
    timeout = limit.total_seconds() if limit > NO_TIME else group._changed_timeout
    if timeout is not None:
        args, names = (*args, timeout), (*names, "timeout")
    cdef Operation operation
    cdef Ledger comm = group._ctx._comm
    made = comm.collectives_made
    try:
        operation = run_briefly(entry, blocking, PySequence_Fast_ITEMS(args), count, names)
    except BaseException:
        if comm.collectives_made != made:  # a signal came after the call had taken its place
            next(group._numbers)
        raise
    if operation is None:
        return None
    next(group._numbers)
    pending = None if operation.finished and operation.error is None else hand_over(blocking, operation)
    return finished(blocking, outputs) if pending is None else group._work(pending, outputs, True)


cdef FinishedWork finished(blocking, list outputs):
    cdef FinishedWork work = FinishedWork.__new__(FinishedWork)
    work.blocking, work.outputs = blocking, outputs
    return work


@cython.final
cdef class FinishedWork:
    """Stands in for the `Work` of a call that has succeeded. To make a real one takes as long as the call."""

    cdef object blocking
    cdef list outputs

    def wait(self, timeout=None):
        return True

    @property
    def __class__(self):
        return Work

    def __getattr__(self, name):
        return getattr(self.real(), name)

    cdef real(self):
        pending = Pending(self.blocking._portal)
        pending.set_result([])
        return Work(pending, self.outputs, True)
