"""Records multiplications by packed matrices, with the rounding that their inputs need."""

from camshaft.workers.backends.cpu.codegen import amx, tile
from camshaft.workers.backends.cpu.codegen.host import HAS_AMX, TILE_WIDTH
from camshaft.workers.backends.cpu.kernels import amx_int16, low_rank, operation
from camshaft.workers.backends.cpu.kernels.experts import (
    RANGE_WORDS,
    ROUTE_WORDS,
    ExpertArguments,
    RouteArguments,
    Routing,
)
from camshaft.workers.backends.cpu.kernels.linear import (
    AmxMatrix,
    CompactMatrix,
    Epilogue,
    GateArguments,
    LinearArguments,
    Matrix,
    QuantizedMatrix,
    RoundArguments,
)
from camshaft.workers.backends.cpu.packing import PackedMatrix, Panels
from camshaft.workers.backends.cpu.quantized.amx import amx_kernels_for
from camshaft.workers.backends.cpu.quantized.kernels import kernels_for
from camshaft.workers.backends.cpu.quantized.tile import tile_rows
from camshaft.workers.backends.cpu.table import Buffer, Table, address
from camshaft.workers.backends.interface import Activation, Experts

# With fewer rows, unpacking the weights costs more than AMX saves. It must be at least amx.ROWS.
AMX_MIN_ROWS = 48
_NO_EPILOGUE = Epilogue()
_DENSE = Routing()
_TILE_FORMATS = {
    operation.FLOAT32: "float32",
    operation.FLOAT16: "float16",
    operation.BFLOAT16: "bfloat16",
    operation.INT16_PAIRS: "int16 pairs",
    operation.BFLOAT16_PAIRS: "bfloat16 pairs",
}


def multiply(
    table: Table,
    kind: int,
    x: Buffer,
    matrix: PackedMatrix,
    target: Buffer,
    epilogue: Epilogue = _NO_EPILOGUE,
    routing: Routing = _DENSE,
) -> Buffer:
    inputs = []
    for part in matrix.parts:
        described = describe_matrix(part)._replace(amx=_describe_for_amx(part, kind, epilogue))
        if table.adaptable_indexes and described.amx.split_words:
            # AMX's int16 kernels have an epilogue of their own. The others give the same bits.
            described = described._replace(amx=described.amx._replace(min_rows=0))
        # Rounding comes before scattering, so that each row is rounded only once.
        source = _round(table, x, part, described)
        if source.rows_per_token < target.rows_per_token:
            copies = table.like(target, source.width)
            source = table.record(operation.SCATTER, source, copies, ExpertArguments(routing))
        inputs.append((source, LinearArguments(described, epilogue, routing)))
    shrunk = None
    if (index := table.adaptable_indexes.get(id(matrix))) is not None:
        shrunk = table.like(x, low_rank.ROW_WORDS)
        table.record(operation.SHRINK, x, shrunk, low_rank.ShrinkArguments(index))
    first_output = first_panel = 0
    joins_stage = False
    for part, (source, arguments) in zip(matrix.parts, inputs, strict=True):
        if shrunk:
            rows = address(shrunk.memory), shrunk.memory.shape[1]
            arguments = arguments._replace(low_rank=low_rank.LowRank(*rows, first_panel))
        first_panel += part.planes.shape[1]
        table.record(kind, source, target, arguments, 0, first_output, joins_stage)
        first_output += part.outputs
        joins_stage = (
            part.outputs % TILE_WIDTH == 0
        )  # or the next must overwrite this one's padding
    return target


def multiply_gated(
    table: Table, x: Buffer, matrix: PackedMatrix, activation: Activation, routing: Routing = _DENSE
) -> Buffer:
    epilogue = activation_epilogue(activation)
    result = table.buffer(matrix.outputs, x.only_output_rows, routing.top_k or 1)
    if len(matrix.parts) == 1:
        return multiply(table, operation.GATED_LINEAR, x, matrix, result, epilogue, routing)
    both = multiply(table, operation.LINEAR, x, matrix, result, routing=routing)
    return gate(table, both, activation)


def gate(table: Table, both: Buffer, activation: Activation) -> Buffer:
    gated = table.like(both, both.width // 2)
    return table.record(operation.GATE, both, gated, GateArguments(activation_epilogue(activation)))


def mix_experts(table: Table, x: Buffer, router_logits: Buffer, experts: Experts) -> Buffer:
    routes = table.like(x, ROUTE_WORDS * experts.chosen)
    ranges = table.buffer(RANGE_WORDS * experts.count, max_rows=1)
    routing = Routing(
        experts=experts.count,
        top_k=experts.chosen,
        routes=address(routes.memory),
        routes_stride=routes.memory.shape[1],
        ranges=address(ranges.memory),
    )
    arguments = RouteArguments(routing, experts.normalizes, address(experts.scales))
    table.record(operation.ROUTE, router_logits, routes, arguments)
    table.record(operation.SORT_BY_EXPERT, routes, routes, ExpertArguments(routing))
    inner = multiply_gated(table, x, experts.gate_and_up, experts.activation, routing)
    results = table.like(inner, x.width)
    multiply(table, operation.LINEAR, inner, experts.down, results, routing=routing)
    mixed = table.like(x, x.width)
    return table.record(operation.COMBINE, results, mixed, ExpertArguments(routing))


def _round(table: Table, x: Buffer, part: Panels, matrix: Matrix) -> Buffer:
    """Return `x` in the format that the matrix multiplies, recording its rounding only once."""
    if part.layout:
        words = part.blocks * part.layout.activation_words
    elif part.weight_format == operation.INT16_PAIRS:
        words = matrix.amx.split_words + (x.width + 1) // 2 + 1
    elif part.weight_format == operation.BFLOAT16_PAIRS:
        words = (x.width + 1) // 2
    else:
        return x
    form = part.weight_format, part.layout, part.blocks, part.first_input, matrix.quantized.order
    if form not in x.rounded:
        rounded = table.like(x, words)
        x.rounded[form] = table.record(operation.ROUND, x, rounded, RoundArguments(matrix))
    return x.rounded[form]


def activation_epilogue(activation: Activation) -> Epilogue:
    return Epilogue(**activation._asdict())


def describe_matrix(part: Panels) -> Matrix:
    matrix = Matrix(
        weights=part.planes.ctypes.data,
        weight_format=part.weight_format,
        panels=part.planes.shape[1],
        plane_stride=part.planes.strides[0] // 4,
        panel_words=part.planes.shape[2] // 4,
        weight_scales=address(part.scales),
        bias=address(part.bias),
    )
    if part.is_compact:
        compact = CompactMatrix(
            multiply_and_unpack=tile.multiply_for("compact", tile.Unpacking.WRITES),
            multiply_unpacked=tile.multiply_for("compact", tile.Unpacking.READS),
        )
        return matrix._replace(multiply=tile.multiply_for("compact"), compact=compact)
    if not (layout := part.layout):
        return matrix._replace(multiply=tile.multiply_for(_TILE_FORMATS[part.weight_format]))
    quantized = QuantizedMatrix(
        blocks=part.blocks,
        first_input=part.first_input,
        order=0 if part.order is None else part.order.ctypes.data,
        strip_bytes=layout.strip_bytes(part.blocks),
        codes_start=layout.codes_start(part.blocks),
        unpacked_strip_bytes=layout.unpacked().strip_bytes(part.blocks),
        kernels=kernels_for(layout),
    )
    return matrix._replace(tile_rows=tile_rows(layout), quantized=quantized)


def _describe_for_amx(part: Panels, kind: int, epilogue: Epilogue) -> AmxMatrix:
    # With groups of 16, scaling the sums takes so long that AMX gains nothing.
    if (
        HAS_AMX
        and (layout := part.layout)
        and layout.groups_per_block == 1
        and not layout.has_float8_codes
    ):
        return AmxMatrix(
            min_rows=AMX_MIN_ROWS,
            inputs_per_dot=layout.group_size,
            scratch_bytes=2 * layout.unpacked().strip_bytes(part.blocks),
            kernels=amx_kernels_for(layout),
        )
    if HAS_AMX and part.weight_format == operation.INT16_PAIRS:
        pairs = part.planes[:, 0].nbytes // (4 * TILE_WIDTH)
        split_words = pairs + -pairs % amx_int16.CHUNK_WORDS
        return AmxMatrix(
            min_rows=AMX_MIN_ROWS,
            inputs_per_dot=amx.ROW_BYTES,
            scratch_bytes=4 * split_words * TILE_WIDTH + 2 * amx_int16.SUMS_BYTES,
            split_words=split_words,
            kernels=amx_int16.kernels_for(kind, epilogue, part.bias is not None),
        )
    return AmxMatrix()
