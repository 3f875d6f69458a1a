"""One linear layer of the CPU back end, without a model around it."""

from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cpu import products
from camshaft.workers.backends.cpu.arithmetic import Arithmetic
from camshaft.workers.backends.cpu.kernels import operation
from camshaft.workers.backends.cpu.kernels.threads import Threads
from camshaft.workers.backends.cpu.packing import Packer
from camshaft.workers.backends.cpu.program import Interpreter
from camshaft.workers.backends.cpu.table import Table
from camshaft.workers.slots import SlotTables


def pack(weights, linear="int16"):
    packer = Packer(Arithmetic(linear, "int16", expands_quantized=False))
    return packer.pack([weights], bias=None, is_gated=False)


def multiply(values, matrix):
    """Run one linear layer, on buffers that have no rows to spare."""
    rows, inputs = values.shape
    table = Table(rows)
    x = table.buffer(inputs)
    x.memory[:, :inputs] = values
    result = products.multiply(table, operation.LINEAR, x, matrix, table.buffer(matrix.outputs))

    batch = BatchBuilder()
    batch.add(0, 0, rows, [])
    threads = Threads(1, table.scratch_floats())
    Interpreter(threads, SlotTables(1, 16, 16), False).run(table.finish(), batch.build())
    return result.memory[:, : matrix.outputs].copy()
